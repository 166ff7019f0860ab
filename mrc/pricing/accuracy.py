"""How wrong the modelled times may be: the held-out errors of the measured fleets that are most like a node."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import msgspec

from mrc.catalog import Model
from mrc.catalog.entry import Strict
from mrc.catalog.lookup import built_in, built_in_engines
from mrc.pricing.node import Node

Parallelism = Literal["tensor-parallel", "attention-dp", "disaggregated"]
#: Prompts count as measured up to this many times the longest that was, and down to this share of the shortest.
_PROMPT_REACH = 2
#: Formats of one precision differ a little in their scales.
_BITS_REACH = 0.75
_ERRORS = ("tpot_median_error", "tpot_p90_error", "ttft_median_error", "ttft_p90_error")


class FleetClass(Strict, frozen=True):
    """A table of accuracy.toml, which scripts/check_timing.py writes."""

    has_experts: bool
    parallelism: Parallelism
    engine: str
    rows: int
    gpus: tuple[str, ...]
    layers: tuple[str, ...]
    prompt_tokens: tuple[int, int]
    most_gpus: int
    least_weight_bits: float
    least_kv_bits: float
    tpot_median_error: float
    tpot_p90_error: float
    ttft_median_error: float
    ttft_p90_error: float

    @property
    def name(self) -> str:
        return f"{_kind(self.has_experts)}, {self.parallelism}, {self.engine}"


def _kind(has_experts: bool) -> str:
    return "MoE" if has_experts else "dense"


def parallelism_of(node: Node, *, is_disaggregated: bool) -> Parallelism:
    return "disaggregated" if is_disaggregated else "attention-dp" if node.attention_ranks > 1 else "tensor-parallel"


def layer_kinds(model: Model) -> set[str]:
    groups = model.layer_groups
    kinds: set[str] = {"latent" if group.kind == "full" and group.latent else group.kind for group in groups}
    return kinds | {"sparse" for group in groups if group.top_k}


@cache
def _classes() -> list[FleetClass]:
    return msgspec.convert(built_in("accuracy")["classes"], list[FleetClass])


def _differences(measured: FleetClass, node: Node, prompt_tokens: float | None) -> list[str]:
    found = [node.engine] * (node.engine != measured.engine)
    found += [f"the {node.gpu.name}"] * (node.gpu.name not in measured.gpus)
    found += [f"{kind} layers" for kind in sorted(layer_kinds(node.model) - set(measured.layers))]
    found += [f"{node.gpu_count} GPUs a node"] * (node.gpu_count > measured.most_gpus)
    weight_bits, kv_bits = node.model.weight_bits, node.model.kv_bits
    found += [f"{weight_bits:.2g}-bit weights"] * (weight_bits < _BITS_REACH * measured.least_weight_bits)
    found += [f"{kv_bits:.2g}-bit KV"] * (kv_bits < _BITS_REACH * measured.least_kv_bits)
    shortest, longest = measured.prompt_tokens
    if prompt_tokens and not shortest / _PROMPT_REACH <= prompt_tokens <= longest * _PROMPT_REACH:
        found.append(f"prompts of {prompt_tokens:,.0f} tokens (they had {shortest:,} to {longest:,})")
    return found


def expected_error(
    node: Node, *, is_disaggregated: bool = False, prompt_tokens: float | None = None, unmeasured: Sequence[str] = ()
) -> dict[str, Any]:
    """`prompt_tokens` is a typical length, and `unmeasured` what the fleet uses that no measured one did.

    The errors are null unless `is_measured`; `nearest` may still have some.
    """
    has_experts, parallelism = bool(node.model.experts), parallelism_of(node, is_disaggregated=is_disaggregated)
    alike = [one for one in _classes() if (one.has_experts, one.parallelism) == (has_experts, parallelism)]
    nearest = min(
        alike,
        key=lambda one: (len(_differences(one, node, prompt_tokens)), one.engine != node.engine, -one.rows),
        default=None,
    )
    if nearest is None:
        differences = [f"a {_kind(has_experts)} model that is {parallelism}"]
        summary = f"Nothing like this fleet was measured: none ran {differences[0]}."
    else:
        differences = [*_differences(nearest, node, prompt_tokens), *unmeasured]
        errors = (
            f"time per token was {nearest.tpot_median_error:.0%} off at the median and {nearest.tpot_p90_error:.0%} "
            f"at p90, and mean TTFT {nearest.ttft_median_error:.0%} and {nearest.ttft_p90_error:.0%}"
        )
        summary = f"On {nearest.rows:,} runs on real GPUs ({nearest.name}), held out of the fit, {errors}."
        if node.engine_details not in built_in_engines():
            summary += f" That is with the built-in constants of {node.engine}, and this result has your own."
        if differences:
            lacking = " or ".join(differences)
            summary = f"Nothing like this fleet was measured: the nearest runs were not with {lacking}. {summary}"
    return {
        "is_measured": not differences,
        **{key: None if differences else getattr(nearest, key) for key in _ERRORS},
        "not_measured": differences,
        "nearest": nearest and {"name": nearest.name} | msgspec.to_builtins(nearest),
        "as_of": built_in("accuracy")["as_of"],
        "summary": summary,
    }

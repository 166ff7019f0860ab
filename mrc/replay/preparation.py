"""From a command's inputs to a workload, with the model that a trace of experts or decode-time KV needs."""

from typing import Any

from mrc.catalog import Catalog
from mrc.errors import MrcError
from mrc.ingest import ReadOptions, load
from mrc.policies.workload import Workload
from mrc.pricing.node import Node
from mrc.pricing.timing import StepTime
from mrc.replay.scoring import Rules
from mrc.replay.token_loop import ModelOverrides, TokenLoop, fit_loop
from mrc.trace import ObjectTrace, Trace
from mrc.trace.passes import is_token_loop
from mrc.units import require_positive


def open_workload(
    inputs: Any, read_options: dict[str, Any], rules: Rules, catalog: Catalog, node: Node, given: ModelOverrides
) -> tuple[Workload, list[str], TokenLoop | None]:
    trace = load(inputs, ReadOptions(**read_options, routed_model=node.model if given.model else None))
    return prepare_workload(trace, rules, catalog, node, given)


def prepare_workload(
    trace: Trace, rules: Rules, catalog: Catalog, node: Node, given: ModelOverrides
) -> tuple[Workload, list[str], TokenLoop | None]:
    if given.context_tokens is not None:
        require_positive(given.context_tokens, "--context-tokens")
    if isinstance(trace, ObjectTrace) and is_token_loop(trace):
        loop = fit_loop(trace, catalog, node, given)
        workload, warnings = rules.prepare(loop.trace, step_times=loop.step_compute_s)
        return workload, [*warnings, *loop.warnings], loop
    if given.stream_dense or given.context_tokens:
        raise MrcError(f"--stream-dense and --context-tokens are for expert routing, and {trace.origin} is not that.")
    timing = StepTime.modelled(node, batch=1)
    return *rules.prepare(trace, timing.pair_s / timing.token_s), None


def require_sizes(loop: TokenLoop | None, workload: Workload, *, has_counts: bool) -> None:
    """Experts without a size can be studied only in caches that are given as counts or shares."""
    if loop and loop.holds_weights and not workload.trace.has("size_bytes") and not has_counts:
        raise MrcError(
            f"{workload.trace.origin}: the expert size is missing. Give --model (from `mrc list models`, or a "
            "config.json) or --object-size, or give cache sizes as counts of experts."
        )

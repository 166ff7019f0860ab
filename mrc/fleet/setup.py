"""The options that every study of a fleet takes: how to read the trace, the counting rules, and the system."""

from dataclasses import fields, replace
from typing import Any

from mrc.catalog import Catalog
from mrc.catalog.system import System
from mrc.catalog.systems import load_system
from mrc.errors import MrcError
from mrc.files import PathLike, check_output
from mrc.fleet.layout import Layout, lay_out
from mrc.fleet.routing import parse_router
from mrc.fleet.token_loop import fit_system
from mrc.ingest import ReadOptions, input_paths
from mrc.options.flags import as_flags
from mrc.pricing.node import Node
from mrc.replay.preparation import prepare_workload
from mrc.replay.runner import Runner
from mrc.replay.scoring import Rules, check_seed
from mrc.replay.token_loop import ModelOverrides, TokenLoop
from mrc.trace import Trace
from mrc.units import as_list

NODE_OPTIONS = ("model", "gpu", "gpus", "kv_dtype", "weight_bits", "gpu_price")
SYSTEM_OPTIONS = (
    *NODE_OPTIONS,
    *("system", "nodes", "router", "policy", "tier", "write", "ttl", "budget", "chunk_tokens", "max_batch"),
    *("group_delay", "class_order", "prefetch_lead", "timeout", "retries", "draft_tokens", "step_compute"),
)
_EXPERT_OPTIONS = ("context_tokens", "stream_dense")
# A TTL belongs to the system's tiers, and a fleet hits only leading blocks.
_RULE_OPTIONS = tuple(field.name for field in fields(Rules) if field.name not in ("ttl", "hit_rule"))


class FleetSetup:
    def __init__(self, options: dict[str, Any], system: System | None = None) -> None:
        """A `system` takes the place of the options that describe one."""
        self.options = {name: value for name, value in options.items() if value is not None}
        self.seed: int = self.options.get("seed", 0)
        check_seed(self.seed)
        self.rules = Rules(**{name: self.options[name] for name in _RULE_OPTIONS if name in self.options})
        self.catalog = Catalog(self.options.get("catalog"))
        others = set(self.options) - {*SYSTEM_OPTIONS, *_RULE_OPTIONS, *_EXPERT_OPTIONS, "seed", "catalog"}
        self.read = ReadOptions(**{name: self.options[name] for name in others})
        self.system = system or self.system_with({})
        if self.system.model:
            self.read = replace(self.read, routed_model=self.catalog.model(self.system.model))
        #: Of the trace that was prepared last, if it is of experts or decode-time KV.
        self.loop: TokenLoop | None = None

    def changed(self, **options: Any) -> "FleetSetup":
        return FleetSetup(self.options | options)

    def system_with(self, changes: dict[str, Any]) -> System:
        options = {name: value for name, value in (self.options | changes).items() if name in SYSTEM_OPTIONS}
        options |= {name: str(options[name]) for name in ("model", "policy") if name in options}
        options |= {"class_order": as_list(options["class_order"])} if "class_order" in options else {}
        parts = options.pop("system", None), self.catalog, options.pop("tier", ()), options.pop("budget", ())
        system = load_system(*parts, **options)
        parse_router(system.router)
        return system

    def flags_with(self, changes: dict[str, Any]) -> list[str]:
        """The arguments of `mrc simulate` for `system_with(changes)`."""
        return as_flags(
            changes | {name: value for name, value in self.options.items() if name not in changes and value != 0}
        )

    def check_output(self, html: PathLike | None, trace: Any) -> None:
        if html is not None:
            files = (self.options.get(name) for name in ("system", "model", "catalog", "policy"))
            check_output(html, [*input_paths(trace), *filter(None, files)])

    def prepare(self, trace: Trace, **rules: Any) -> tuple[Runner, list[str]]:
        own, node = replace(self.rules, **rules), Node.of_system(self.system, self.catalog)
        stated = ModelOverrides.of_system(self.system, own.object_size, *map(self.options.get, _EXPERT_OPTIONS))
        workload, warnings, self.loop = prepare_workload(trace, own, self.catalog, node, stated)
        return Runner(workload, None, self.seed), warnings

    def derive(self, trace: Trace, **rules: Any) -> Runner:
        """Like `prepare`, for a trace that was made from one already prepared."""
        return self.prepare(trace, **{"object_size": None} | rules)[0]

    def lay_out(self, system: System, runner: Runner) -> Layout:
        system = fit_system(system, self.loop, runner.workload) if self.loop else system
        layout = lay_out(system, self.catalog, runner.workload, runner.seed, self.rules.retain_s)
        if self.rules.partial_block and any(tier.choice and tier.choice.is_engine for tier in layout.design.tiers):
            raise MrcError("an engine's policy follows its own rules, which --partial-block would change.")
        return layout

"""What every question about a fleet starts from: how to read the trace, the counting rules, and the system."""

from typing import Any

from mrc.catalog import Catalog
from mrc.catalog.system import System
from mrc.catalog.systems import load_system
from mrc.errors import MrcError
from mrc.fleet.layout import Layout, lay_out
from mrc.fleet.routing import parse_router
from mrc.fleet.token_loop import fit_system
from mrc.options.serving import FleetOptions
from mrc.replay.preparation import prepare_workload, read_options
from mrc.replay.runner import Runner
from mrc.replay.scoring import Rules
from mrc.replay.token_loop import TokenLoop
from mrc.trace import Trace
from mrc.warnings import ResultWarning


class FleetSetup:
    def __init__(self, options: FleetOptions, system: System | None = None) -> None:
        """A `system` takes the place of the options that describe one."""
        self.options, self.seed, self.catalog = options.part(FleetOptions), options.seed, Catalog(options.catalog)
        # A TTL belongs to the system's tiers.
        self.rules = options.part(Rules).changed(ttl=None)
        self.system = system or self.system_with({})
        self.read = read_options(options, self.catalog, self.system.model)
        #: Of the trace that was prepared last, if it is of experts or decode-time KV.
        self.loop: TokenLoop | None = None

    def changed(self, **options: Any) -> "FleetSetup":
        return FleetSetup(self.options.changed(**options))

    def system_with(self, changes: dict[str, Any]) -> System:
        system = load_system(self.options.changed(**changes), self.catalog)
        parse_router(system.router)
        return system

    def flags_with(self, changes: dict[str, Any]) -> list[str]:
        """The arguments of `mrc simulate` for `system_with(changes)`, the changes first."""
        return FleetOptions(**{**changes, **self.options.given, **changes}).to_arguments()

    def prepare(self, trace: Trace, **rules: Any) -> tuple[Runner, list[ResultWarning]]:
        workload, warnings, self.loop = prepare_workload(trace, self.rules.changed(**rules), self.catalog, self.system)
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

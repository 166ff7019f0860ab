"""What every question about a fleet starts from: the options, the system, and a trace made ready for it."""

from typing import Any

from mrc.catalog import Catalog
from mrc.catalog.system import System
from mrc.catalog.systems import load_system
from mrc.errors import MrcError, unknown_name
from mrc.fleet.latency import check_budgets
from mrc.fleet.layout import Layout
from mrc.fleet.routing import parse_router
from mrc.fleet.simulation import SimulationRun, can_be_timed
from mrc.fleet.token_loop import fit_system
from mrc.options.serving import FleetOptions
from mrc.replay.preparation import prepare_workload, read_options
from mrc.replay.runner import Runner
from mrc.replay.scoring import Rules
from mrc.trace import PrefixTrace, Trace


class FleetSetup:
    """All that can be checked before a trace is read."""

    def __init__(self, options: FleetOptions, system: System | None = None) -> None:
        """A `system` takes the place of the options that describe one."""
        self.options, self.catalog = options.part(FleetOptions), Catalog(options.catalog)
        # A TTL belongs to the system's tiers.
        self.rules = options.part(Rules).changed(ttl=None)
        self.system = system or load_system(self.options, self.catalog)
        for router in filter(None, (self.system.router, self.system.prefill_router)):
            parse_router(router)
        self.read = read_options(options, self.catalog, self.system.model)

    def prepare(self, trace: Trace) -> "Simulator":
        """For the user's trace. One that is sampled from it may lose a rare class, and is not checked."""
        simulator = Simulator(self, trace, self.rules)
        check_classes(self.system, simulator.workload.trace)
        _check_replies(self.system, simulator.workload.trace)
        return simulator


class Simulator:
    """One trace, to replay through any system."""

    def __init__(self, setup: FleetSetup, trace: Trace, rules: Rules) -> None:
        self.setup = setup
        #: `loop` is of a trace of experts or decode-time KV.
        self.workload, self.warnings, self.loop = prepare_workload(trace, rules, setup.catalog, setup.system)
        self.runner = Runner(self.workload, None, rules.seed)

    def with_trace(self, trace: Trace, **rules: Any) -> "Simulator":
        """For a trace that was made from this one, and so has its object sizes."""
        return Simulator(self.setup, trace, self.setup.rules.changed(object_size=None, **rules))

    def is_timed(self, *, untimed: bool) -> bool:
        """Whether it is replayed in time. If not, options that need that are refused."""
        options, system = self.setup.options, self.setup.system
        timed = not untimed and can_be_timed(self.workload, system.scheduler)
        if not timed and (options.clients or options.arrivals not in (None, "logged")):
            flag = "--clients" if options.clients else f"--arrivals {options.arrivals}"
            lack = (
                "--untimed has none" if untimed else f"{self.workload.trace.origin} has none. Give --rate or --clients"
            )
            raise MrcError(f"{flag} sends requests as replies end, so it needs times, and {lack}.")
        if untimed and (system.nodes_by_hour or system.prefill_nodes_by_hour):
            raise MrcError(
                "nodes by hour finish their requests before they go, which takes times. Leave out --untimed."
            )
        check_budgets(system, self.setup.catalog.tiers, timed=timed)
        return timed

    def lay_out(self, system: System, runner: Runner | None = None) -> Layout:
        """A `runner` is this one's with another seed."""
        system = fit_system(system, self.loop, self.workload) if self.loop else system
        return Layout(system, self.setup.catalog, runner or self.runner, self.setup.rules)

    def run(self, system: System, *, timed: bool = True, load: float = 1.0) -> SimulationRun:
        return SimulationRun(self.lay_out(system), timed=timed, load=load)


def _check_replies(system: System, trace: Trace) -> None:
    if any(budget.tpot_p50_s or budget.tpot_p99_s for budget in system.budgets):
        if not isinstance(trace, PrefixTrace):
            raise MrcError(f"{trace.origin} has no requests, and so no TPOT. Limit the time of a step with p50 or p99.")
        if not trace.has("output_tokens"):
            raise MrcError(f"{trace.origin} has no output lengths, so a limit on TPOT cannot be judged.")


def check_classes(system: System, trace: Trace) -> None:
    known = list(trace.provenance.whole_log_classes or filter(None, trace.labels("class")[1]))
    # Presets pin weights by default, which does no harm to a trace without any.
    pinning = (tier for tier in system.tiers if tier.pinned_classes != ("weight",))
    named = {
        "--budget": [budget.class_name for budget in system.budgets if budget.class_name != "*"],
        "--class-order": [name for name in system.scheduler.class_order if name != "*"],
        "pinned_classes": [name for tier in pinning for name in tier.pinned_classes],
    }
    for option, names in named.items():
        if absent := [name for name in names if name not in known]:
            raise MrcError(f"{option} on {trace.origin}: {unknown_name('class', absent[0], known)}")

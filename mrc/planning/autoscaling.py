"""A cheap number of nodes for each hour of a trace, found with hindsight. Each replay tries all hours at once."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import numpy as np

from mrc.catalog.system import System
from mrc.fleet.costs import Ledger
from mrc.fleet.loop.schedule import HOUR_S
from mrc.fleet.routing import parse_router
from mrc.fleet.setup import Simulator
from mrc.fleet.simulation import SimulationRun
from mrc.jit.arrays import Array
from mrc.options.serving import SCHEDULES
from mrc.planning.hours import HourFigures, Hours
from mrc.results import ratio

#: The fixed fleet's replay, those that look for each hour's fewest nodes, and those that check the schedule.
MOST_REPLAYS, _SEARCH_REPLAYS = 10, 5
#: For a system that does not say how long a node takes to start.
ASSUMED_STARTUP_S = 300
#: A first step away from a guess, as a share of the nodes. A larger one would leave a backlog to the next hours.
_STEP_SHARE = 0.1
#: An hour that needs it may have so many times the fixed fleet's nodes.
_MOST_GROWTH = 1.5
#: Figures within this factor are alike: an hour's p99 moves as much when its requests are routed another way.
_SLACK = 1.1
#: Five weeks.
_MOST_HOURS = 840


class HourRow(HourFigures):
    start_s: float
    nodes: int
    prefill_nodes: int
    meets_targets: bool
    fixed_hit_ratio: float | None
    fixed_ttft_p99_s: float | None
    fixed_tpot_p99_s: float | None
    fixed_meets_targets: bool


class FleetTotals(TypedDict):
    #: A node that only prefills counts in proportion to its GPUs.
    node_hours: float
    hit_ratio: float | None
    ttft_p99_s: float | None
    tpot_p99_s: float | None
    usd: float | None
    usd_per_month: float | None
    usd_per_mtok: float | None


class FixedFleet(FleetTotals):
    nodes: int
    prefill_nodes: int


class Autoscaling(FleetTotals):
    hours: list[HourRow]
    fixed: FixedFleet
    saving_usd_per_month: float
    saving_share: float | None
    #: Against the fixed fleet: to the cold caches of new nodes, and to having fewer caches.
    lost_hit_tokens: int
    #: The fixed fleet's nodes over the fewest that meet the targets. Each hour keeps that margin.
    headroom: float
    startup_s: float
    replays: int
    #: The options of `simulate` that turn the fixed fleet into this one. Empty if it is the fixed fleet.
    changes: dict[str, Any]
    simulate_args: list[str]


class _Trial(NamedTuple):
    """What is kept of a replay."""

    nodes: Array
    totals: FleetTotals
    hits: int
    figures: list[HourFigures]
    #: As `Hours.measured` gives them.
    values: Array
    limits: Array
    has_backlog: Array

    @property
    def meets_targets(self) -> Array:
        """By hour, and then for the whole replay."""
        return np.asarray((self.values <= self.limits).all(axis=1))


def autoscale(
    simulator: Simulator,
    system: System,
    ttft_p99_s: float | None,
    tpot_p99_s: float | None,
    *,
    spare: int = 0,
    headroom: float = 1.0,
    on_replay: Callable[[], object] = lambda: None,
) -> Autoscaling | None:
    """`headroom` is the nodes of the fixed fleet, its spares included, over the fewest that meet the targets.

    None for under two hours or over `_MOST_HOURS`, with clients, or with the logged nodes.
    """
    time_us, first = simulator.workload.time_us, simulator.workload.first_scored
    has_hours = time_us is not None and time_us[first] + 2 * HOUR_S * 1e6 <= time_us[-1] <= _MOST_HOURS * HOUR_S * 1e6
    if not has_hours or system.scheduler.clients or parse_router(system.router).name == "recorded":
        return None
    search = _Search(simulator, system, (ttft_p99_s, tpot_p99_s), on_replay)
    return search.describe(search.run(spare, headroom))


class _Search:
    """It counts the nodes of the role that has more of them. Those of the other keep their proportion."""

    def __init__(
        self,
        simulator: Simulator,
        system: System,
        targets_s: tuple[float | None, float | None],
        on_replay: Callable[[], object],
    ) -> None:
        self._simulator, self._system, self._targets_s, self._on_replay = simulator, system, targets_s, on_replay
        self._startup_s = system.startup_s if "startup" in system.given else ASSUMED_STARTUP_S
        self._roles = {"nodes": system.nodes or 1, "prefill_nodes": system.prefill_nodes}
        self._size, run = max(self._roles.values()), simulator.run(system)
        hours = Hours(run)
        self._count, self._work_s = hours.count, hours.work_s()
        self._first_hour = min(int(run.scored_from_s // HOUR_S), hours.count - 1)
        self._trials: dict[bytes, _Trial] = {}
        self._headroom, self._fixed = 1.0, self._keep(np.full(hours.count, self._size), run, hours)
        self._most = int(np.ceil(self._size * _MOST_GROWTH))
        #: In place of limits that the fixed fleet passes only just, over the whole replay, or with more nodes too.
        self._relaxed = np.zeros_like(self._fixed.values)
        is_near = np.asarray((self._fixed.values <= self._fixed.limits * _SLACK).all(axis=1))
        self._relax(np.append(is_near[:-1], True))

    def run(self, spare: int, headroom: float) -> _Trial:
        fewest = self._fewest(self._size / headroom)
        # The peak keeps the whole fleet, so that slack which the fixed fleet has all day is not counted as a saving.
        self._headroom = headroom = max(headroom, self._size / int(fewest.max()))
        # The spares are whole nodes in every hour, and the rest of the headroom is in proportion.
        factor, found = max(1, headroom * (1 - spare / self._roles["nodes"])), [self._fixed]
        spare_nodes = spare * self._size / self._roles["nodes"]
        nodes = np.minimum(_whole(fewest * factor + spare_nodes), np.maximum(fewest, self._size))
        for attempt in range(MOST_REPLAYS):
            if len(self._trials) == MOST_REPLAYS:
                break
            trial = self._replay(nodes)
            if not (fails := self._faults(trial)).any():
                found.append(trial)
                break
            nodes = self._repaired(trial.nodes, fails, attempt)
        return min(found, key=lambda trial: (self._faults(trial).any(), trial.totals["usd_per_month"] or 0))

    def _fewest(self, peak_nodes: float) -> Array:
        """By hour, the fewest nodes that met the targets in some replay. The first guess follows the work."""
        is_missed = self._fails(self._fixed)[:-1]
        failing, meeting = np.where(is_missed, self._size, 0), np.where(is_missed, self._most, self._size)
        nodes = _whole(peak_nodes * self._work_s / (self._work_s.max() or 1)).clip(1, self._size)
        nodes, was_excused = np.where(is_missed, self._most, nodes), np.zeros(self._count, bool)
        for attempt in range(_SEARCH_REPLAYS):
            trial = self._replay(nodes)
            if attempt == 0 and (is_futile := is_missed & self._fails(trial)[:-1]).any():
                self._relax(np.append(is_futile, False))
                failing[is_futile], meeting[is_futile] = 0, self._size
            fails = self._fails(trial)[:-1]
            # An hour gets a second chance, if an earlier one may be to blame.
            was_excused = fails & trial.has_backlog & ~was_excused
            meeting = np.where(fails, meeting, np.minimum(meeting, nodes))
            failing = np.where(fails & ~was_excused & (nodes < meeting), np.maximum(failing, nodes), failing)
            if (is_settled := meeting - failing <= 1).all():
                break
            steps = _whole(nodes * _STEP_SHARE * (1 + attempt))
            middle = (failing + meeting) // 2
            nearer = np.where(fails, np.minimum(middle, nodes + steps), np.maximum(middle, meeting - steps))
            nodes = np.where(is_settled, meeting, np.where(was_excused, nodes, nearer).clip(failing + 1, meeting))
        return meeting

    def _repaired(self, nodes: Array, fails: Array, attempt: int) -> Array:
        """More nodes in the hours that fail. Where that has not helped, they also start an hour sooner, to be warm."""
        is_raised = fails[:-1] if fails[:-1].any() else np.ones(self._count, bool)
        is_last = len(self._trials) == MOST_REPLAYS - 1
        more = np.maximum(nodes + _whole(nodes * _STEP_SHARE * 2**attempt), self._size * (is_last and fails[:-1].any()))
        most = np.where(fails[:-1] & (nodes >= self._size), self._most, np.maximum(nodes, self._size))
        raised = np.where(is_raised, np.minimum(more, most), nodes)
        is_early = is_raised & ((raised == nodes) | (attempt > 0) | is_last)
        for _ in range(1 + attempt):
            raised[:-1] = np.where(is_early[1:], np.maximum(raised[:-1], raised[1:].clip(max=self._size)), raised[:-1])
            is_early = np.append(is_early[1:], False)
        return raised

    def _relax(self, rows: Array) -> None:
        is_over = rows[:, None] & (self._fixed.values > self._fixed.limits)
        self._relaxed[is_over] = self._fixed.values[is_over] * _SLACK

    def _fails(self, trial: _Trial) -> Array:
        """By hour, and then for the whole replay."""
        return np.asarray((trial.values > np.maximum(trial.limits, self._relaxed)).any(axis=1))

    def _faults(self, trial: _Trial) -> Array:
        """Which hours a fixed fleet misses is partly chance. So as many may miss here, if they have all its nodes."""
        fails, fixed = self._fails(trial), self._fixed
        if np.count_nonzero(~trial.meets_targets[:-1]) <= np.count_nonzero(~fixed.meets_targets[:-1]):
            is_alike = (trial.values <= np.maximum(trial.limits, self._relaxed.max(axis=0))).all(axis=1)
            fails[:-1] &= ~(is_alike[:-1] & (trial.nodes >= self._size))
        return fails

    def _by_role(self, nodes: Array) -> dict[str, Array]:
        return {role: -(-nodes * fixed // self._size) for role, fixed in self._roles.items()}

    def _changes(self, nodes: Array) -> dict[str, Any]:
        changes: dict[str, Any] = {"startup": f"{self._startup_s:.15g}s"}
        for role, counts in self._by_role(nodes).items():
            if counts.any():
                changes |= {role: int(counts.max()), SCHEDULES[role]: ",".join(map(str, counts))}
        return {} if (nodes == self._size).all() else changes

    def _replay(self, nodes: Array) -> _Trial:
        # The warm-up is not judged, and must not be starved.
        nodes = np.append(np.full(self._first_hour, nodes[self._first_hour]), nodes[self._first_hour :])
        if nodes.tobytes() in self._trials:
            return self._trials[nodes.tobytes()]
        run = self._simulator.run(self._system.changed(**self._changes(nodes)))
        return self._keep(nodes, run, Hours(run, self._count))

    def _keep(self, nodes: Array, run: SimulationRun, hours: Hours) -> _Trial:
        bill, whole = Ledger(run).bill, hours.figures()
        totals = FleetTotals(
            node_hours=run.paid_nodes * (run.duration_s or 0) / HOUR_S,
            hit_ratio=run.hit_ratio,
            ttft_p99_s=whole["ttft_p99_s"],
            tpot_p99_s=whole["tpot_p99_s"],
            usd=bill.usd,
            usd_per_month=bill.usd_per_month,
            usd_per_mtok=bill.usd_per_mtok,
        )
        figures, measured = list(map(hours.figures, range(hours.count))), hours.measured(*self._targets_s)
        self._trials[nodes.tobytes()] = trial = _Trial(nodes, totals, run.hits, figures, *measured, hours.has_backlog())
        self._on_replay()
        return trial

    def describe(self, trial: _Trial) -> Autoscaling:
        fixed, by_role, rows = self._fixed, self._by_role(trial.nodes), []
        meets, fixed_meets = trial.meets_targets, fixed.meets_targets
        for hour, (figures, of_fixed) in enumerate(zip(trial.figures, fixed.figures, strict=True)):
            row = HourRow(
                start_s=hour * HOUR_S,
                nodes=int(by_role["nodes"][hour]),
                prefill_nodes=int(by_role["prefill_nodes"][hour]),
                **figures,
                meets_targets=bool(meets[hour]),
                fixed_hit_ratio=of_fixed["hit_ratio"],
                fixed_ttft_p99_s=of_fixed["ttft_p99_s"],
                fixed_tpot_p99_s=of_fixed["tpot_p99_s"],
                fixed_meets_targets=bool(fixed_meets[hour]),
            )
            rows.append(row)
        saving_usd = (fixed.totals["usd_per_month"] or 0) - (trial.totals["usd_per_month"] or 0)
        return Autoscaling(
            **trial.totals,
            hours=rows,
            fixed=FixedFleet(**fixed.totals, nodes=self._roles["nodes"], prefill_nodes=self._roles["prefill_nodes"]),
            saving_usd_per_month=saving_usd,
            saving_share=ratio(saving_usd, fixed.totals["usd_per_month"]),
            lost_hit_tokens=fixed.hits - trial.hits,
            headroom=self._headroom,
            startup_s=self._startup_s,
            replays=len(self._trials),
            changes=self._changes(trial.nodes),
            simulate_args=[],
        )


def _whole(nodes: Array) -> Array:
    """Rounded up, but not for the last bits of a product."""
    return np.asarray(np.ceil(nodes - 1e-9), np.int64)

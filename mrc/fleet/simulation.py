"""One replay of one system, and the figures that every command reads from it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from mrc.errors import MrcError
from mrc.fleet.layout import Layout
from mrc.fleet.loop.params import CAUSES, LATEST_S
from mrc.fleet.loop.run import FleetOutcome, replay_fleet
from mrc.fleet.loop.scheduler import DONE, FAILED
from mrc.jit.arrays import Array
from mrc.policies.workload import ObjectWorkload, Workload
from mrc.pricing.node import GB
from mrc.pricing.tiers import Traffic, read_time_s
from mrc.replay.runner import Runner
from mrc.replay.scoring import scored_duration_s
from mrc.replay.single import UNTIMED_STEP_US
from mrc.results import ratio

#: A system is overloaded if, in some quarter of the trace, most steps wait longer than both of these.
OVERLOAD_WAIT_S, OVERLOAD_SERVICE_TIMES = 10.0, 20
_OVERLOAD_FAILED_SHARE = 0.01


def can_be_timed(workload: Workload) -> bool:
    """Steps of objects can run back to back, but requests need arrival times."""
    return workload.time_us is not None or isinstance(workload, ObjectWorkload)


def _require_in_range(time_s: float, remedy: str) -> None:
    if not time_s < LATEST_S:
        raise MrcError(f"simulated time would pass {LATEST_S / 86400 / 365:,.0f} years, the clock's limit. {remedy}.")


def _last_end_s(outcome: FleetOutcome) -> float:
    if outcome.scheduler is None:
        return 0.0 if outcome.accesses is None else float(outcome.accesses.free_s.max())
    # A request whose fetch would take for ever is left unfinished.
    requests = outcome.scheduler.requests[outcome.workload.scored_steps]
    return float(np.where(np.isin(requests["state"], (DONE, FAILED)), requests["finished_s"], np.inf).max())


class Times(NamedTuple):
    """Per scored step. A request that failed counts with the time at which it was given up."""

    arrival_s: Array
    #: Until its node took it up.
    wait_s: Array
    #: Until its first token, or the end of a step of objects.
    latency_s: Array
    service_s: Array
    end_s: Array
    has_failed: Array


class SimulationRun:
    def __init__(
        self, runner: Runner, layout: Layout, *, timed: bool, load: float = 1.0, placement: Array | None = None
    ) -> None:
        self.runner, self.layout, self.load = runner, layout, load
        placement = layout.placement if placement is None else placement
        time_us = runner.workload.time_us
        last_us = len(runner.workload.steps) * UNTIMED_STEP_US if time_us is None else int(time_us[-1])
        _require_in_range(last_us / 1e6 / load, "Raise --load-factor")
        self.outcome = outcome = replay_fleet(runner, layout.design, timed=timed, speed=load, placement=placement)
        _require_in_range(_last_end_s(outcome), "Check the speeds of links and GPUs, the timeout and the backoff")
        self.workload, self.is_timed = self.outcome.workload, timed
        self.scored = self.workload.scored_steps
        self.scored_rows = self.workload.scored_rows
        #: The replay's tiers by the level that they stand for. One more stands for recomputing.
        self._levels = np.array(
            [at for at, placed in enumerate(layout.placed) for _ in placed.numbers] + [len(layout.placed)]
        )

    @cached_property
    def times(self) -> Times | None:
        outcome, arrival_s = self.outcome, self.outcome.arrivals_s[self.scored]
        if outcome.scheduler is not None:
            requests = outcome.scheduler.requests[self.scored]
            has_failed = requests["state"] == FAILED
            start_s, first_s = (
                np.where(has_failed, requests["finished_s"], requests[at]) for at in ("admitted_s", "first_token_s")
            )
            service_s = requests["prefill_s"] + self.layout.design.timing.time_s(iterations=1)
            return Times(
                arrival_s, start_s - arrival_s, first_s - arrival_s, service_s, requests["finished_s"], has_failed
            )
        if outcome.accesses is None or not self.is_timed:
            return None
        start_s, end_s = outcome.accesses.starts_s[self.scored], outcome.accesses.ends_s[self.scored]
        arrival_s = arrival_s if outcome.accesses.has_times else start_s
        return Times(
            arrival_s, start_s - arrival_s, end_s - arrival_s, end_s - start_s, end_s, np.zeros(len(end_s), bool)
        )

    @cached_property
    def is_overloaded(self) -> bool:
        if (times := self.times) is None:
            return False
        limit_s = max(OVERLOAD_WAIT_S, OVERLOAD_SERVICE_TIMES * times.service_s.mean())
        quarters = np.array_split(times.wait_s, min(4, len(times.wait_s)))
        return bool(max(map(np.median, quarters)) > limit_s or times.has_failed.mean() > _OVERLOAD_FAILED_SHARE)

    @cached_property
    def duration_s(self) -> float | None:
        """How long the fleet is paid for: as long as the traffic lasts, or until it is done if it cannot keep up."""
        if self.workload.has_modelled_times:
            return self._busy_s()
        given_s = scored_duration_s(self.workload)
        if self.times is not None and (given_s is None or self.is_overloaded):
            return float(self.times.end_s.max() - self.times.arrival_s.min()) or None
        return None if given_s is None else given_s / self.load

    @cached_property
    def unhoused_s(self) -> float:
        """The time that a model waits on the host link for what no tier holds."""
        node = self.layout.node
        if not self.workload.has_modelled_times or self.layout.design.tiers[-1].is_complete:
            return 0.0
        return int(self.counts_bytes[:, -1].sum()) / (node.gpu_count * node.gpu.host_link_gb_s * GB)

    def _busy_s(self) -> float:
        """Of a model whose scored steps run back to back."""
        layout, busy_s, by_level_bytes = self.layout, self.unhoused_s, self.counts_bytes.sum(axis=(0, 2))
        if self.times is not None:
            return busy_s + float(self.times.service_s.sum())
        # A step waits out a tier's latency once at most.
        fetches = np.minimum(self.counts.sum(axis=(0, 2)), len(self.step_classes))
        fetched = zip(layout.placed, by_level_bytes.tolist(), fetches.tolist(), strict=False)
        waits_s = [
            read_time_s(placed.tier, Traffic(size_bytes, fetches=count)) for placed, size_bytes, count in fetched
        ]
        return busy_s + sum(waits_s[1:]) + layout.design.step_compute_s * len(self.step_classes)

    @property
    def prefetched_bytes(self) -> int:
        """Into the top tier, during the scored steps."""
        return int(self.outcome.tiers["prefetch_written_bytes"][self.layout.placed[0].numbers].sum())

    @cached_property
    def request_tokens(self) -> Array:
        """By scored request, level and cause. A request that failed has none."""
        assert self.outcome.prompts is not None
        tokens = np.add.reduceat(
            self.outcome.prompts.tokens[self.scored], np.flatnonzero(np.diff(self._levels, prepend=-1)), axis=1
        )
        if self.times is not None:
            tokens[self.times.has_failed] = 0
        return np.asarray(tokens)

    @cached_property
    def cached_tokens(self) -> Array:
        """By scored request, those that some tier served."""
        return np.asarray(self.request_tokens[:, :-1].sum(axis=(1, 2), dtype=np.int64))

    @cached_property
    def classes(self) -> tuple[Array, list[str | None]]:
        """The class of each scored row, and their names."""
        codes, names = self.workload.trace.labels("class")
        return codes[self.scored_rows], names

    @cached_property
    def step_classes(self) -> Array:
        codes = self.workload.trace.labels("class")[0]
        return (self.workload.steps.per_step(codes) if isinstance(self.workload, ObjectWorkload) else codes)[
            self.scored
        ]

    def tally(self, groups: Array, group_count: int, *, in_bytes: bool = False) -> Array:
        """Tokens or accesses, or their bytes, by the group of their scored row, by level and by cause."""
        shape = group_count, len(self.layout.placed) + 1, len(CAUSES)
        if (accesses := self.outcome.accesses) is None:
            columns = self.request_tokens.reshape(len(groups), -1).T
            counts = np.array([np.bincount(groups, column, group_count) for column in columns], np.int64).T.reshape(
                shape
            )
            return counts * (self.layout.node.model.kv_bytes_per_token if in_bytes else 1)
        outcomes = accesses.outcomes[self.scored_rows]
        cells = np.ravel_multi_index((groups, self._levels[outcomes["source"]], outcomes["cause"]), shape)
        weights = np.broadcast_to(accesses.sizes_bytes, len(accesses.outcomes))[self.scored_rows] if in_bytes else None
        return np.bincount(cells, weights, np.prod(shape)).astype(np.int64).reshape(shape)

    @cached_property
    def counts(self) -> Array:
        """By class, level and cause."""
        return self.tally(self.classes[0], len(self.classes[1]))

    @cached_property
    def counts_bytes(self) -> Array:
        return self.tally(self.classes[0], len(self.classes[1]), in_bytes=True)

    @property
    def has_bytes(self) -> bool:
        return not isinstance(self.workload, ObjectWorkload) or self.workload.steps.sizes_bytes is not None

    @cached_property
    def hits(self) -> int:
        return int(self.counts[:, :-1].sum())

    @cached_property
    def total(self) -> int:
        if isinstance(self.workload, ObjectWorkload):
            return len(self.classes[0])
        return int(self.workload.steps.input_tokens[self.scored].sum())

    @property
    def hit_ratio(self) -> float | None:
        return ratio(self.hits, self.total)

    @cached_property
    def output_tokens(self) -> Array:
        """Per scored request or step of a model, those that it produced. Empty for other object traces."""
        if isinstance(self.workload, ObjectWorkload):
            return self.workload.step_tokens[1][self.scored] if self.workload.passes else np.zeros(0, np.int64)
        produced = self.workload.trace.numbers("output_tokens", np.int64)[self.scored]
        return produced if self.times is None else np.where(self.times.has_failed, 0, produced)

    def latency_s(self, percent: float, chosen: Array | slice = slice(None)) -> float | None:
        if self.times is None or not len(latencies_s := self.times.latency_s[chosen]):
            return None
        return float(np.percentile(latencies_s, percent))

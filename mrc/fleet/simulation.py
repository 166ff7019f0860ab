"""One replay of one system, and the figures that every command reads from it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from mrc.errors import MrcError
from mrc.fleet.layout import Layout
from mrc.fleet.loop.params import CAUSES, LATEST_S, FleetParams
from mrc.fleet.loop.run import FleetOutcome, replay_fleet
from mrc.fleet.loop.scheduler import DONE, FAILED
from mrc.jit.arrays import Array
from mrc.policies.workload import ObjectWorkload, Workload
from mrc.pricing.node import GB
from mrc.pricing.tiers import Traffic, read_time_s
from mrc.replay.scoring import scored_duration_s
from mrc.replay.single import UNTIMED_STEP_US
from mrc.results import ratio

#: A system is overloaded if, in some quarter of the trace, most steps wait longer than both of these.
OVERLOAD_WAIT_S, OVERLOAD_SERVICE_TIMES = 10.0, 20
_OVERLOAD_FAILED_SHARE = 0.01


def can_be_timed(workload: Workload) -> bool:
    """Steps of objects can run back to back, but requests need arrival times."""
    return workload.time_us is not None or isinstance(workload, ObjectWorkload)


def percentile(values: Array, percent: float) -> float | None:
    return float(np.percentile(values, percent)) if len(values) else None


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
    """Counts by tier have one more at the end, which stands for recomputing."""

    def __init__(
        self,
        layout: Layout,
        *,
        timed: bool,
        load: float = 1.0,
        placement: Array | None = None,
        params: FleetParams | None = None,
    ) -> None:
        """A `placement` of each step takes the place of the router, and `params` that of the layout's."""
        self.layout, self.is_timed, self.load = layout, timed, load
        params, time_us = params or layout.params, layout.workload.time_us
        if placement is None and params.router.name == "recorded":
            placement = layout.placement
        last_us = len(layout.workload.steps) * UNTIMED_STEP_US if time_us is None else int(time_us[-1])
        _require_in_range(last_us / 1e6 / load, "Raise --load-factor")
        self.outcome = outcome = replay_fleet(layout.runner, params, timed=timed, load=load, placement=placement)
        _require_in_range(_last_end_s(outcome), "Check the speeds of links and GPUs, the timeout and the backoff")
        self.workload = outcome.workload
        self.scored, self.scored_rows = self.workload.scored_steps, self.workload.scored_rows

    @cached_property
    def times(self) -> Times | None:
        outcome, arrival_s = self.outcome, self.outcome.arrivals_s[self.scored]
        if outcome.scheduler is not None:
            requests = outcome.scheduler.requests[self.scored]
            has_failed, end_s = requests["state"] == FAILED, requests["finished_s"]
            start_s, first_s = (np.where(has_failed, end_s, requests[at]) for at in ("admitted_s", "first_token_s"))
            service_s = requests["prefill_s"] + self.layout.params.timing.time_s(iterations=1)
        elif outcome.accesses is not None and self.is_timed:
            start_s, end_s = outcome.accesses.starts_s[self.scored], outcome.accesses.ends_s[self.scored]
            arrival_s = arrival_s if outcome.accesses.has_times else start_s
            first_s, service_s, has_failed = end_s, end_s - start_s, np.zeros(len(end_s), bool)
        else:
            return None
        return Times(arrival_s, start_s - arrival_s, first_s - arrival_s, service_s, end_s, has_failed)

    @property
    def failed_requests(self) -> int:
        return 0 if self.times is None else int(self.times.has_failed.sum())

    @property
    def stalled_s(self) -> float | None:
        """How long engines had work but waited for a fetch, summed over the nodes."""
        return None if self.outcome.scheduler is None else float(self.outcome.scheduler.nodes["stalled_s"].sum())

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
        logged_s = scored_duration_s(self.workload)
        if self.times is not None and (logged_s is None or self.is_overloaded):
            return float(self.times.end_s.max() - self.times.arrival_s.min()) or None
        return None if logged_s is None else logged_s / self.load

    @cached_property
    def host_read_s(self) -> float:
        """The time that a model waits on the host link for what no tier holds."""
        node = self.layout.node
        if not self.workload.has_modelled_times or self.layout.has_backing_store:
            return 0.0
        return int(self.counts_bytes[:, -1].sum()) / (node.gpu_count * node.gpu.host_link_gb_s * GB)

    def _busy_s(self) -> float:
        """Of a model whose scored steps run back to back."""
        if self.times is not None:
            return self.host_read_s + float(self.times.service_s.sum())
        steps, sizes_bytes = len(self.step_classes), self.counts_bytes.sum(axis=(0, 2)).tolist()
        # A step waits out a tier's latency once at most.
        fetched = zip(self.layout.tiers, sizes_bytes, self.tier_hits, strict=False)
        waits_s = [read_time_s(tier.hardware, Traffic(size, fetches=min(hits, steps))) for tier, size, hits in fetched]
        return self.host_read_s + sum(waits_s[1:]) + self.layout.params.scheduling.step_compute_s * steps

    @cached_property
    def request_tokens(self) -> Array:
        """By scored request, tier and cause. A request that failed has none."""
        assert self.outcome.prompts is not None
        starts = [0, *(tier.parts.stop for tier in self.layout.tiers)]
        tokens = np.add.reduceat(self.outcome.prompts.tokens[self.scored], starts, axis=1)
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
        codes = self.workload.steps.per_step(codes) if isinstance(self.workload, ObjectWorkload) else codes
        return codes[self.scored]

    def tally(self, groups: Array, group_count: int, *, in_bytes: bool = False) -> Array:
        """Tokens or accesses, or their bytes, by the group of their scored row, by tier and by cause."""
        tiers = self.layout.tiers
        shape = group_count, len(tiers) + 1, len(CAUSES)
        if (accesses := self.outcome.accesses) is None:
            columns = self.request_tokens.reshape(len(groups), -1).T
            counts = np.array([np.bincount(groups, column, group_count) for column in columns], np.int64)
            return counts.T.reshape(shape) * (self.layout.node.model.kv_bytes_per_token if in_bytes else 1)
        outcomes = accesses.outcomes[self.scored_rows]
        tier_of_part = np.repeat(np.arange(len(tiers) + 1), [*(len(tier.parts) for tier in tiers), 1])
        cells = np.ravel_multi_index((groups, tier_of_part[outcomes["source"]], outcomes["cause"]), shape)
        weights = np.broadcast_to(accesses.sizes_bytes, len(accesses.outcomes))[self.scored_rows] if in_bytes else None
        return np.bincount(cells, weights, np.prod(shape)).astype(np.int64).reshape(shape)

    @cached_property
    def counts(self) -> Array:
        """By class, tier and cause."""
        return self.tally(self.classes[0], len(self.classes[1]))

    @cached_property
    def counts_bytes(self) -> Array:
        return self.tally(self.classes[0], len(self.classes[1]), in_bytes=True)

    @property
    def has_bytes(self) -> bool:
        return not isinstance(self.workload, ObjectWorkload) or self.workload.steps.sizes_bytes is not None

    @cached_property
    def tier_hits(self) -> list[int]:
        return list(self.counts[:, :-1].sum(axis=(0, 2)).tolist())

    @property
    def hits(self) -> int:
        return sum(self.tier_hits)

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
        return None if self.times is None else percentile(self.times.latency_s[chosen], percent)

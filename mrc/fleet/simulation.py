"""One replay of one system, and the figures that every command reads from it."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from mrc.catalog import Link
from mrc.errors import MrcError
from mrc.fleet.closed_loop import Waits
from mrc.fleet.layout import Layout
from mrc.fleet.loop.event_loop import DONE, FAILED, REFUSED
from mrc.fleet.loop.links import READ, WRITE
from mrc.fleet.loop.params import CAUSES, LATEST_S, FleetParams
from mrc.fleet.loop.run import FleetOutcome, Watch, replay_fleet
from mrc.fleet.overload import Times, is_overloaded
from mrc.fleet.tiering import NodeGroup
from mrc.fleet.work import Served, paid_nodes, prefill_weight
from mrc.jit.arrays import Array
from mrc.options.serving import SchedulerOptions
from mrc.policies.workload import ObjectWorkload, PrefixWorkload, Workload
from mrc.pricing.bill import ELASTIC, NodeTime
from mrc.pricing.node import GB
from mrc.pricing.tiers import Traffic, read_time_s
from mrc.replay.scoring import scored_duration_s
from mrc.replay.single import UNTIMED_STEP_US
from mrc.results import ratio


def can_be_timed(workload: Workload, options: SchedulerOptions) -> bool:
    """Steps of objects can run back to back, but requests need arrival times, or clients that send them."""
    return workload.time_us is not None or isinstance(workload, ObjectWorkload) or options.clients is not None


def percentile(values: Array, percent: float) -> float | None:
    return float(np.percentile(values, percent)) if len(values) else None


def _require_in_range(time_s: float, remedy: str) -> None:
    if not time_s < LATEST_S:
        raise MrcError(f"simulated time would pass {LATEST_S / 86400 / 365:,.0f} years, the clock's limit. {remedy}.")


def _last_end_s(outcome: FleetOutcome) -> float:
    if outcome.requests is None:
        return 0.0 if outcome.accesses is None else float(outcome.accesses.free_s.max())
    # A request whose fetch would take for ever is left unfinished.
    requests = outcome.requests[outcome.workload.scored_steps]
    return float(np.where(np.isin(requests["state"], (DONE, FAILED, REFUSED)), requests["finished_s"], np.inf).max())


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
        watch: Watch | None = None,
    ) -> None:
        """A `placement` of each step takes the place of the router, and `params` that of the layout's."""
        self.layout, self.is_timed, self.load = layout, timed, load
        params, time_us = params or layout.params, layout.workload.time_us
        self.params = params
        if placement is None and params.router.name == "recorded":
            placement = layout.placement
        last_us = len(layout.workload.steps) * UNTIMED_STEP_US if time_us is None else int(time_us[-1])
        _require_in_range(last_us / 1e6 / load, "Raise --load-factor")
        outcome = replay_fleet(layout.runner, params, timed=timed, load=load, placement=placement, watch=watch)
        self.outcome = outcome
        _require_in_range(_last_end_s(outcome), "Check the speeds of links and GPUs, the timeout and the backoff")
        self.workload = outcome.workload
        self.scored, self.scored_rows = self.workload.scored_steps, self.workload.scored_rows

    @cached_property
    def is_refused(self) -> Array:
        """Per scored step. Such a request takes no time and no work, and counts in no latency."""
        return np.asarray(self.outcome.is_refused[self.scored])

    @cached_property
    def is_served(self) -> Array:
        """Per scored step."""
        return np.asarray(~self.is_refused if self.times is None else ~(self.is_refused | self.times.has_failed))

    @cached_property
    def times(self) -> Times | None:
        outcome, workload = self.outcome, self.workload
        arrival_s = logged_s = outcome.arrivals_s[self.scored]
        is_open, has_failed = np.ones(len(arrival_s), bool), np.zeros(len(arrival_s), bool)
        if outcome.requests is not None:
            assert isinstance(workload, PrefixWorkload)
            requests = outcome.requests[self.scored]
            end_s, is_done = requests["finished_s"], requests["state"] == DONE
            first_s = np.where(is_done, requests["first_token_s"], end_s)
            service_s = requests["prefill_s"] * self.params.attention_ranks + self.params.timing.decode_s(0, 1)
            start_s = requests["admitted_s"]
            if self.params.decode:
                # It may wait again, for the fabric and for room on a node that decodes.
                start_s = np.maximum(start_s, first_s - requests["outside_s"] - service_s)
            start_s = np.where(is_done, start_s, np.where(self.is_refused, arrival_s, end_s))
            has_failed, waits = requests["state"] == FAILED, Waits.of(self.params, workload)
            logged_s, is_open = waits.logged_s[self.scored] / self.load, waits.is_open[self.scored]
        elif outcome.accesses is not None and self.is_timed:
            start_s, end_s = outcome.accesses.starts_s[self.scored], outcome.accesses.ends_s[self.scored]
            arrival_s = logged_s = arrival_s if outcome.accesses.has_times else start_s
            first_s, service_s = end_s, end_s - start_s
        else:
            return None
        wait_s, latency_s = start_s - arrival_s, first_s - arrival_s
        return Times(arrival_s, logged_s, wait_s, latency_s, service_s, end_s, has_failed, is_open)

    @cached_property
    def preemptions(self) -> Array:
        """Per scored step."""
        requests = self.outcome.requests
        return np.zeros(len(self.is_refused), int) if requests is None else requests["preemptions"][self.scored]

    @property
    def failed_requests(self) -> int:
        return 0 if self.times is None else int(self.times.has_failed.sum())

    @property
    def stalled_s(self) -> float | None:
        """How long engines had work but waited for a fetch, summed over the nodes."""
        return None if self.outcome.engines is None else self._paid_s(self.outcome.engines["stalled_s"])

    @property
    def spent_s(self) -> float | None:
        """How long the nodes worked or waited for a fetch, summed. Untimed, as long as they were paid for."""
        if (engines := self.outcome.engines) is not None:
            return self._paid_s(engines["busy_s"] + engines["stalled_s"])
        if self.times is not None:
            return self.host_read_s + float(self.times.service_s.sum())
        return self.duration_s and self.duration_s * self.paid_nodes

    def _paid_s(self, by_node_s: Array) -> float:
        """A request of the warm-up may outlast the scored ones."""
        paid_s, decoding = np.minimum(by_node_s, self.duration_s or 0), self.layout.decode.params.nodes
        return float(paid_s[:decoding].sum() + paid_s[decoding:].sum() * prefill_weight(self.layout))

    @cached_property
    def scored_from_s(self) -> float:
        """When the bill starts."""
        has_times = self.workload.time_us is not None or self.outcome.requests is not None
        return float(self.outcome.arrivals_s[self.workload.first_scored :].min()) * has_times

    def _rented_s(self, group: NodeGroup, from_s: float, until_s: float) -> Array:
        """By start of a node, its time within those bounds: from its start-up until its last request has left."""
        assert group.schedule is not None
        schedule, engines = group.schedule.at_load(self.load), self.outcome.engines
        ends_s = schedule.stops_s
        if engines is not None:
            ends_s = np.maximum(
                ends_s, engines["stretch_start_s"][engines["is_prefill"] == (group is self.layout.prefill)]
            )
        begins_s = schedule.starts_s - self.layout.system.startup_s
        return np.asarray(ends_s.clip(from_s, until_s) - begins_s.clip(from_s, until_s))

    def paid_shares(self, group: NodeGroup) -> Array:
        """By start of a node, the share of `duration_s` that it is paid for."""
        if group.schedule is None:
            return np.ones(group.nodes)
        if not self.duration_s:
            return np.asarray(group.schedule.starts_s == 0, float)
        return self._rented_s(group, self.scored_from_s, self.scored_from_s + self.duration_s) / self.duration_s

    def mean_nodes(self, group: NodeGroup) -> float:
        """That are paid for."""
        return float(self.paid_shares(group).sum())

    def mean_count(self, group: NodeGroup, scope: str, most: int) -> float:
        """Of some tier or link. A node's own comes and goes with it, and what nodes share stays."""
        return self.mean_nodes(group) if scope == "node" and most == group.nodes else most

    def _both_roles(self, amount: Callable[[NodeGroup], float]) -> float:
        prefill = self.layout.prefill
        return amount(self.layout.decode) + (amount(prefill) * prefill_weight(self.layout) if prefill else 0)

    @property
    def paid_nodes(self) -> float:
        """On average."""
        return self._both_roles(self.mean_nodes)

    @property
    def warmup_node_s(self) -> float:
        """The node time before the bill starts."""

        def before_s(group: NodeGroup) -> float:
            if group.schedule is None:
                return group.nodes * (self.scored_from_s + self.layout.system.startup_s)
            return float(self._rented_s(group, -np.inf, self.scored_from_s).sum())

        return self._both_roles(before_s)

    def rented_bytes(self, position: int) -> float:
        """Of a tier, over all its instances and on average."""
        tier = self.layout.tiers[position]
        return (tier.rented_bytes or 0) * self.mean_count(self.layout.front, tier.hardware.scope, tier.instances)

    @cached_property
    def is_overloaded(self) -> bool:
        if (times := self.times) is None:
            if self.layout.work is None or scored_duration_s(self.workload) is None:
                return False
            sent_s = self.outcome.arrivals_s[self.scored]
            none = np.zeros(len(sent_s))
            service_s = none + self.work_time.prefill_s / len(sent_s)
            times = Times(sent_s, sent_s, none, none, service_s, sent_s, none > 0, none == 0)
        return is_overloaded(times.where(~self.is_refused), self.load, self._needed_s)

    def _needed_s(self, chosen: Array) -> float:
        """`chosen` is among those not refused. Steps of objects are not batched, so their backlog is all queued."""
        if not isinstance(self.workload, PrefixWorkload):
            return 0.0
        return self.least_s(np.flatnonzero(~self.is_refused)[chosen])

    def least_s(self, rows: Array) -> float:
        """The least time in which the fleet could serve those of the scored requests."""
        assert isinstance(self.workload, PrefixWorkload)
        served, block_tokens = self.served.where(rows), self.workload.steps.block_tokens
        sides = filter(None, (self.params, self.params.decode))
        return max(served.least_s(side, block_tokens) / self._live_share(side) for side in sides)

    def _live_share(self, side: FleetParams) -> float:
        """Of the starts of nodes, on average while work came that did not wait for the fleet."""
        if side.schedule is None:
            return 1.0
        until_s = self.outcome.arrivals_s[-1] if self.times is None else self.scored_from_s + self.times.open_span_s
        return side.schedule.at_load(self.load).mean_nodes(self.scored_from_s, until_s) / side.nodes

    @cached_property
    def duration_s(self) -> float | None:
        """How long the fleet is paid for: from the first scored send until nodes and links have done all the work."""
        logged_s, times = scored_duration_s(self.workload), self.times
        has_phase = isinstance(self.workload, ObjectWorkload) and self.workload.is_in_phase is not None
        if self.workload.has_modelled_times:
            done_s = self._busy_s()
        elif times is not None and not (has_phase and logged_s):
            done_s = float(times.end_s.max() - times.arrival_s.min())
        elif logged_s is None:
            return None
        else:
            work_s = self.work_time.counted_s(ELASTIC) if times is None else float(times.service_s.sum())
            done_s = max(logged_s / self.load, (work_s or 0) / paid_nodes(self.layout))
        return max([done_s, *map(self.link_busy_s, range(len(self.links)))]) or None

    @property
    def links(self) -> list[Link]:
        """Those of the tiers, and then any between the nodes that prefill and those that decode."""
        fabric = self.layout.fabric if self.outcome.transfer_links is not None else None
        return [*self.layout.links, *filter(None, [fabric])]

    def lanes(self, link: int) -> tuple[Array, Array]:
        """Those that read and those that write. A transfer of KV is both, at its two ends."""
        own, far = self.outcome.links, self.outcome.transfer_links
        if far is not None and link == len(self.layout.links):
            return far.lanes_of(len(far.links) - 1, READ), own.lanes_of(link, WRITE)
        return own.lanes_of(link, READ), own.lanes_of(link, WRITE)

    def mean_lanes(self, link: int) -> tuple[float, float]:
        """How many of `lanes` are paid for, on average."""
        layout, (reads, writes) = self.layout, self.lanes(link)
        reading = layout.decode if link == len(layout.links) else layout.front

        def mean(lanes: Array, group: NodeGroup) -> float:
            is_own = group.schedule is not None and self.links[link].link_scope == "node"
            return len(lanes) * (float(self.paid_shares(group).mean()) if is_own else 1)

        return mean(reads, reading), mean(writes, layout.front)

    def link_busy_s(self, link: int) -> float:
        """Of its busiest lane, with that lane's part of the streamed weights."""
        reads, writes = (lanes["busy_s"] for lanes in self.lanes(link))
        spill, streamed_s = self.layout.spill, 0.0
        if spill and link in self.layout.tiers[spill.tier].params.route:
            streamed_s = self.streamed_weight_bytes / self.layout.params.links[link].read_bytes_per_s / len(reads)
        return float(max(reads.max() + streamed_s, writes.max()))

    @property
    def streamed_weight_bytes(self) -> int:
        """Weights read from behind HBM. Untimed, iterations are taken to be full."""
        layout, engines = self.layout, self.outcome.engines
        if layout.spill is None or layout.work is None:
            return 0
        if engines is not None:
            iterations = engines["iterations"][layout.decode.params.nodes if layout.prefill else 0 :]
            return round(float(iterations.sum()) * layout.spill.iteration_bytes)
        chunks = (self.total - self.hits) / layout.params.scheduling.chunk_tokens
        return round((chunks + int(self.output_tokens.sum()) / layout.work.decode_batch) * layout.spill.iteration_bytes)

    @cached_property
    def served(self) -> Served:
        if self.outcome.prompts is not None:
            return Served(self._part_tokens.sum(axis=(1, 2), dtype=np.int64), self.cached_tokens, self.output_tokens)
        assert isinstance(self.workload, ObjectWorkload)
        inputs = self.workload.step_tokens[0][self.scored] if self.workload.passes else np.zeros(0, np.int64)
        return Served(inputs, np.zeros_like(inputs), self.output_tokens)

    @cached_property
    def work_time(self) -> NodeTime:
        """The computing that was asked for, in full batches."""
        if self.layout.work:
            return self.served.elastic_time(self.layout)
        return NodeTime(decode_s=self.layout.system.scheduler.step_compute_s * len(self.step_classes))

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
        """By scored request, tier and cause. A request that was not served has none."""
        starts = [0, *(tier.parts.stop for tier in self.layout.tiers)]
        return np.asarray(np.add.reduceat(self._part_tokens, starts, axis=1))

    @cached_property
    def _part_tokens(self) -> Array:
        """By the tiers of the replay, which under other `params` are not those of the layout."""
        assert self.outcome.prompts is not None
        tokens = self.outcome.prompts.tokens[self.scored]
        return np.asarray(tokens if self.times is None else tokens * ~self.times.has_failed[:, None, None])

    @cached_property
    def cached_tokens(self) -> Array:
        """By scored request, those that some tier served."""
        return np.asarray(self._part_tokens[:, :-1].sum(axis=(1, 2), dtype=np.int64))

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
        return np.asarray(produced * self.is_served)

    def latency_s(self, percent: float, chosen: Array | bool = True) -> float | None:
        return None if self.times is None else percentile(self.times.latency_s[chosen & ~self.is_refused], percent)

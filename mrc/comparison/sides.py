"""One side of a comparison: a log or counters, as figures for all of it and for each label."""

from typing import Any, NamedTuple

import numpy as np

from mrc.analysis import summary
from mrc.comparison.result import REPLAYED, REPORTED, Figures
from mrc.diagnosis.observed import gpu_bill, with_omitted_zeros
from mrc.diagnosis.text import Log
from mrc.diagnosis.variant import Variant
from mrc.errors import MrcError
from mrc.fleet.setup import FleetSetup
from mrc.ingest.counters import Counters, Sums
from mrc.jit.arrays import Array
from mrc.options.serving import SchedulerOptions
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.bill import per_month
from mrc.pricing.node import Node
from mrc.pricing.step_time import GpuWork
from mrc.replay.runner import Runner
from mrc.replay.scoring import scored_duration_s, ttl_in_us
from mrc.results import ratio
from mrc.trace.entries import first_seen_ids
from mrc.warnings import ResultWarning

#: With any of these there is a system to replay through, and otherwise a cache without a limit.
_OF_A_SYSTEM = {"system", "tier", "kv_tokens", "nodes", "nodes_by_hour", "prefill_nodes", "router", "policy"}
_OF_A_SYSTEM |= {*SchedulerOptions.declared}
_LEAST_REPORTED_SHARE = 0.9
_OF_SIZES = ("requests", "input_tokens", "output_tokens")

Labels = tuple[str | None, ...]


class Cell(NamedTuple):
    """Tokens or accesses. `ceiling` is None where no prompts show it."""

    total: float
    hits: float
    ceiling: float | None


def is_replayed(setup: FleetSetup) -> bool:
    return not _OF_A_SYSTEM.isdisjoint(setup.options.given)


class LogSide:
    source, hits_by_tier = "log", None

    def __init__(self, inputs: Any, setup: FleetSetup) -> None:
        self.log = Log(inputs, setup.read)
        trace, of_reports = with_omitted_zeros(self.log.trace)
        self.simulator = simulator = setup.prepare(trace)
        workload = self.workload = simulator.workload
        trace, rows = workload.trace, workload.scored_rows
        self.name, self.kind, self.duration_s = trace.origin, trace.kind, scored_duration_s(workload)
        self.warnings: list[ResultWarning] = [*self.log.warnings, *simulator.warnings, *of_reports]
        self.has_prompts, self._node = not summary.shows_no_sharing(workload), Node.choose(setup.catalog, setup.system)
        self.ceiling = simulator.runner.reuse().seen_before[rows].astype(np.int64)
        is_prefix = isinstance(workload, PrefixWorkload)
        self._inputs = trace.numbers("input_tokens", np.int64)[rows] if is_prefix else np.ones_like(self.ceiling)
        self._outputs = trace.numbers("output_tokens", np.int64)[rows] if trace.has("output_tokens") else None
        self._reported = np.minimum(trace.numbers("cached_tokens", np.int64, -1)[rows], self._inputs)
        covered = ratio(int(self._inputs[self._reported >= 0].sum()), int(self._inputs.sum())) or 0
        #: Enough of them to stand for all. Without prompts there is nothing else to go by.
        self.has_reports = covered >= _LEAST_REPORTED_SHARE or (covered > 0 and not self.has_prompts)
        if 0 < covered < _LEAST_REPORTED_SHARE:
            text = f"Only {covered:.0%} of the input is in requests that report their hits, which may not be typical."
            self.warnings.append(
                ResultWarning("few-reports", text + " The replay is compared instead." * self.has_prompts)
            )
        self._hits = self._replay(setup) if self.has_prompts else None

    def _replay(self, setup: FleetSetup) -> Array:
        workload = self.workload
        if is_replayed(setup):
            variant = Variant(self.simulator, setup.options)
            self.warnings += variant.run.layout.warnings
            return variant.row_hits.astype(np.int64)
        if setup.system.ttl_s is None:
            return self.ceiling
        if workload.time_us is None:
            raise MrcError(f"--ttl needs times, and {self.name} has none. Give --rate.")
        reuse = Runner(workload, ttl_in_us(setup.system.ttl_s)).reuse()
        return reuse.lru(reuse.working_set + workload.largest_step)[0][workload.scored_rows].astype(np.int64)

    def totals_by(self, column: str) -> dict[str | None, float]:
        codes, names = self._labels(column)
        totals = np.bincount(codes, self._inputs, len(names)).tolist()
        return {name: total for name, total in zip(names, totals, strict=True) if total}

    def cells(self, columns: tuple[str, ...], basis: str) -> dict[Labels, Cell]:
        is_counted, hits = self._counted(basis)
        labels = [self._labels(column) for column in columns]
        groups = first_seen_ids(np.zeros(len(hits), np.int64), *(codes for codes, _ in labels))
        totals, hit, ceilings = (np.bincount(groups, each * is_counted) for each in (self._inputs, hits, self.ceiling))
        firsts = np.unique(groups, return_index=True)[1]
        return {
            tuple(names[codes[firsts[group]]] for codes, names in labels): Cell(
                totals[group], hit[group], ceilings[group] if self.has_prompts else None
            )
            for group in np.flatnonzero(totals).tolist()
        }

    def figures(self, basis: str | None, column: str | None = None, names: set[str | None] | None = None) -> Figures:
        """Of the rows that have one of `names` in `column`. The cost is at the hits of `basis`."""
        is_chosen = np.ones(len(self._inputs), bool)
        if column and names is not None:
            codes, known = self._labels(column)
            is_chosen = np.array([name in names for name in known])[codes]
        inputs, is_prefix = self._inputs[is_chosen], self.kind == "prefix"
        outputs = None if self._outputs is None else self._outputs[is_chosen]

        def share(is_counted: Array, hits: Array) -> float | None:
            return ratio(int(hits[is_chosen & is_counted].sum()), int(self._inputs[is_chosen & is_counted].sum()))

        is_counted, hits = self._counted(basis)
        # A request that reported nothing is taken to hit as the others did.
        cached = np.where(is_counted, hits, (share(is_counted, hits) or 0) * self._inputs)[is_chosen]
        sums = Sums(
            len(inputs),
            int(inputs.sum()) if is_prefix else None,
            None if outputs is None else int(outputs.sum()),
            share(*self._counted(REPORTED)),
        )
        usd = None
        if is_prefix and len(inputs):
            work = GpuWork.of_requests(self._node, inputs, np.zeros_like(inputs) if outputs is None else outputs)
            usd = gpu_bill(self._node, work, cached).usd
        return _figures(sums, self.duration_s, usd) | {
            "hit_ratio": share(*self._counted(REPLAYED)),
            "ceiling_hit_ratio": share(np.ones_like(is_chosen), self.ceiling) if self.has_prompts else None,
            "p99_input_tokens": float(np.percentile(inputs, 99)) if is_prefix and len(inputs) else None,
        }

    def prefill_usd(self) -> float | None:
        """Of all its prompts, with no hits."""
        return _prefill_usd(self._node, self._inputs) if self.kind == "prefix" else None

    def _counted(self, basis: str | None) -> tuple[Array, Array]:
        """The rows that have hits of that kind, and the hits."""
        if basis == REPORTED or self._hits is None:
            return self._reported >= 0, self._reported.clip(0)
        return np.ones(len(self._hits), bool), self._hits

    def _labels(self, column: str) -> tuple[Array, list[str | None]]:
        codes, names = self.workload.trace.labels(column)
        return codes[self.workload.scored_rows], names


class CounterSide:
    source, kind, has_prompts, has_reports = "counters", "prefix", False, True

    def __init__(self, counters: Counters, setup: FleetSetup) -> None:
        self._all, self._by_model = counters.total(), counters.by_model()
        self.name, self.duration_s, self.hits_by_tier = (
            counters.name,
            counters.duration_s,
            counters.hits_by_tier() or None,
        )
        self.warnings, self._node = counters.warnings, Node.choose(setup.catalog, setup.system)

    def totals_by(self, column: str) -> dict[str | None, float]:
        sums = self._by_model if column == "model" else {None: self._all}
        return {name: each.input_tokens for name, each in sums.items() if each.input_tokens}

    def cells(self, columns: tuple[str, ...], basis: str) -> dict[Labels, Cell]:
        return {(None,) * len(columns): Cell(1, self._all.hit_ratio or 0, None)}

    def figures(self, basis: str | None, column: str | None = None, names: set[str | None] | None = None) -> Figures:
        """Every request is taken to be of the mean lengths, which leaves out some of attention's cost."""
        parts = [self._all] if names is None else [self._by_model[name] for name in names if name in self._by_model]
        sums = parts[0] if len(parts) == 1 else _added(parts)
        usd = None
        if sums.requests and sums.input_tokens and sums.output_tokens is not None:
            means = (np.array([tokens / sums.requests]) for tokens in (sums.input_tokens, sums.output_tokens))
            work = GpuWork.of_requests(self._node, *means)
            usd = sums.requests * (gpu_bill(self._node, work, work.input_tokens * (sums.hit_ratio or 0)).usd or 0)
        return _figures(sums, self.duration_s, usd)

    def prefill_usd(self) -> float | None:
        requests, inputs = self._all[:2]
        return requests * _prefill_usd(self._node, np.array([inputs / requests])) if requests and inputs else None


Side = LogSide | CounterSide


def _prefill_usd(node: Node, inputs: Array) -> float:
    none = np.zeros_like(inputs)
    return gpu_bill(node, GpuWork.of_requests(node, inputs, none), none).usd or 0.0


def _added(parts: list[Sums]) -> Sums:
    requests, inputs, outputs = (sum(getattr(part, name) or 0 for part in parts) for name in _OF_SIZES)
    hits = sum((part.hit_ratio or 0) * (part.input_tokens or 0) for part in parts)
    return Sums(requests, inputs, outputs, ratio(hits, inputs))


def _figures(sums: Sums, duration_s: float | None, usd: float | None) -> Figures:
    requests, inputs, outputs = (None if amount is None else round(amount) for amount in sums[:3])
    return Figures(
        requests=requests,
        input_tokens=inputs,
        output_tokens=outputs,
        hit_ratio=sums.hit_ratio,
        ceiling_hit_ratio=None,
        reported_hit_ratio=sums.hit_ratio,
        mean_input_tokens=ratio(inputs, requests),
        p99_input_tokens=None,
        mean_output_tokens=ratio(outputs, requests),
        requests_per_s=ratio(requests, duration_s),
        input_tokens_per_s=ratio(inputs, duration_s),
        output_tokens_per_s=ratio(outputs, duration_s),
        usd=usd,
        usd_per_mtok=ratio(usd, ((inputs or 0) + (outputs or 0)) / 1e6),
        usd_per_month=per_month(usd, duration_s),
    )

"""Any policy on a sample of an object trace's keys, in a cache shrunk by the same rate.

For LRU this is SHARDS (Waldspurger et al., 2015). Misses are scaled up and hits are the rest, which is its correction
for the sample's size: whether a few hot keys fall in the sample decides its hits, and hardly changes its misses.
"""

import numpy as np

from mrc.analysis.costs import ObjectPricing
from mrc.analysis.large.accesses import Totals, read_accesses
from mrc.analysis.large.method import Job
from mrc.analysis.large.miniature import Miniature, empty_sample
from mrc.analysis.result import Findings, Measured
from mrc.analysis.summary import drawn_amounts
from mrc.curves.grid import GridCurve, stairs
from mrc.curves.lru import BoundedCurve
from mrc.curves.sampling import Sample, Share
from mrc.policies.workload import ObjectWorkload
from mrc.pricing.sums import ObjectsServed
from mrc.replay.capacities import Capacity, Scale
from mrc.replay.runner import Cell, Runner
from mrc.warnings import ResultWarning

_FEW_OBJECTS = 100


class ObjectSample:
    def __init__(self, job: Job, sample: Sample) -> None:
        self._job, self._sample, self._totals = job, sample, Totals(job)
        for policy in job.policies:
            if policy.reach:
                raise policy.refusal("it prefetches neighbouring keys, which --sample leaves out")
            policy.check(job.timeline.stand_in)
        self._miniature = Miniature(job, sample)
        for piece, accesses in read_accesses(job.timeline, None):
            self._totals.add(piece, accesses)
            table = accesses.trace.table
            if job.timeline.rules.object_size_bytes is not None:
                table = table.append_column("size_bytes", [accesses.sizes_bytes])
            steps = accesses.per_row(piece.first_step + np.arange(len(piece.time_us)))
            self._miniature.add(table, sample.parts(accesses.identities), steps, accesses.per_row(piece.time_us))
        if (runner := self._miniature.runner(sample.shares()[0])) is None:
            raise empty_sample(job, sample)
        self._runner, self._sampled_scale = runner, self._pricing(runner).scale
        sampled = self._sampled_scale
        size_bytes = None if sampled.working_set_bytes is None else round(sampled.working_set_bytes / sample.rate)
        self.scale = Scale("objects", round(sampled.distinct_entries / sample.rate), size_bytes, sampled.entry_bytes)

    def default_sizes(self) -> list[Capacity]:
        sizes = self.scale.round_sizes()
        return [size for size in sizes if not self._is_too_small(size)] or sizes[-1:]

    def measure(self, capacities: list[Capacity]) -> Findings:
        sample, (whole, *parts) = self._sample, self._sample.shares()
        tariff, no_cache = self._totals.tariff(self.scale)
        served = self._estimate(self._runner, whole, capacities)
        by_part = [
            self._estimate(runner, part, capacities) for part in parts if (runner := self._miniature.runner(part))
        ]
        rows = [tariff.price(capacities[cell % len(capacities)], sums) for cell, sums in enumerate(served)]
        for cell, row in enumerate(rows):
            ratios = [part[cell].hits / tariff.total for part in by_part]
            row["hit_ratio_error"] = sample.error(row["hit_ratio"], ratios) if len(ratios) == len(parts) else None
        warnings = []
        if small := [size.label for size in capacities if self._is_too_small(size)]:
            text = (
                f"At {', '.join(small)}, the shrunken cache holds fewer than {_FEW_OBJECTS} objects, which is too few "
                "to stand for the real one. Raise --sample."
            )
            warnings.append(ResultWarning("few-sampled-objects", text))
        return Findings(
            tariff,
            no_cache,
            measured={
                policy.text: list(map(Measured, rows[index * len(capacities) :][: len(capacities)]))
                for index, policy in enumerate(self._job.policies)
            },
            lru=self._lru_curve(capacities),
            trace=self._totals.counts,
            method={"sampled_rows": len(self._miniature), "sampled_keys": self._sampled_scale.distinct_entries},
            method_warnings=warnings,
        )

    def _estimate(self, runner: Runner, share: Share, capacities: list[Capacity]) -> list[ObjectsServed]:
        """For each policy and then each size."""
        pricing, totals = self._pricing(runner), self._totals
        cells = [
            Cell(policy, max(1, round(size.amount * share.rate)), size.in_bytes)
            for policy in self._job.policies
            for size in capacities
        ]

        def scaled(amount: int, most: float = np.inf) -> int:
            return round(min(amount / share.rate, most))

        return [
            ObjectsServed(
                hits=totals.accesses - scaled(pricing.total - sampled.hits, totals.accesses),
                hit_bytes=totals.size_bytes - scaled(pricing.total_bytes - sampled.hit_bytes, totals.size_bytes),
                miss_cost=totals.cost and min((sampled.miss_cost or 0) / share.rate, totals.cost),
                written=scaled(sampled.written),
                prefetched=scaled(sampled.prefetched),
                prefetched_unused=scaled(sampled.prefetched_unused),
            )
            for sampled in map(pricing.served, self._miniature.outcomes(runner, cells))
        ]

    def _lru_curve(self, capacities: list[Capacity]) -> BoundedCurve:
        rate, total = self._sample.rate, self._totals.accesses
        reuse, amounts = self._runner.reuse(capacities[0].in_bytes), GridCurve(drawn_amounts(capacities)).capacities
        misses = self._pricing(self._runner).total - reuse.curve.hits_at(np.rint(amounts * rate).astype(np.int64))
        hits = total - np.rint(np.minimum(misses / rate, total)).astype(np.int64)
        return BoundedCurve(stairs(amounts, hits), getattr(reuse, "smallest_exact", 0) / rate)

    def _pricing(self, runner: Runner) -> ObjectPricing:
        assert isinstance(runner.workload, ObjectWorkload)
        return ObjectPricing(self._job.hardware, runner.workload)

    def _is_too_small(self, size: Capacity) -> bool:
        sampled = self._sampled_scale
        per_object = (sampled.working_set_bytes or 0) / sampled.distinct_entries if size.in_bytes else 1
        return self._sample.rate < 1 and size.amount * self._sample.rate < _FEW_OBJECTS * per_object

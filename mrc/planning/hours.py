"""A replay hour by hour: its figures, and what of them has a limit. A request belongs to the hour that sent it."""

from typing import TypedDict

import numpy as np

from mrc.fleet.latency import describe_budgets, tpots_s
from mrc.fleet.loop.schedule import HOUR_S
from mrc.fleet.overload import FAILED_SHARE
from mrc.fleet.simulation import SimulationRun, percentile
from mrc.fleet.traffic import describe_tiers, wears_out
from mrc.jit.arrays import Array
from mrc.results import ratio

#: With fewer requests a p99 is nearly the slowest of them, so one may pass the target.
LEAST_FOR_P99 = 100
#: An hour is left a backlog if earlier requests still wait for their first token this long into it.
_BACKLOG_S = HOUR_S / 100


class HourFigures(TypedDict):
    requests: int
    hit_ratio: float | None
    ttft_p99_s: float | None
    tpot_p99_s: float | None


class Hours:
    def __init__(self, run: SimulationRun, count: int | None = None) -> None:
        """The last of `count` hours also has any later requests, which a slower closed loop sends."""
        assert run.times is not None
        self._run, self._times, self._tpots_s = run, run.times, tpots_s(run)
        hours = (run.times.arrival_s // HOUR_S).astype(np.int64)
        self.count = count or int(hours.max()) + 1
        hours, kept = np.minimum(hours, self.count - 1), np.flatnonzero(~run.is_refused)
        #: Positions among the scored requests, without those that were refused: all, and by hour.
        self._all, ends = kept, np.cumsum(np.bincount(hours[kept], minlength=self.count))
        self._by_hour = np.split(kept[np.argsort(hours[kept], kind="stable")], ends[:-1])

    def figures(self, hour: int | None = None) -> HourFigures:
        """Without an hour, of the whole replay."""
        rows = self._all if hour is None else self._by_hour[hour]
        served, (ttfts_s, per_token_s) = self._run.served.where(rows), self._latencies_s(rows)
        return HourFigures(
            requests=len(rows),
            hit_ratio=ratio(int(served.cached_tokens.sum()), int(served.input_tokens.sum())),
            ttft_p99_s=percentile(ttfts_s, 99),
            tpot_p99_s=percentile(per_token_s, 99),
        )

    def work_s(self) -> Array:
        """By hour, the least time that the fleet could take."""
        return np.array([self._run.least_s(rows) for rows in self._by_hour])

    def has_backlog(self) -> Array:
        """By hour."""
        answered_s = self._times.arrival_s + self._times.latency_s
        latest_s = np.maximum.accumulate([0, *(answered_s[rows].max(initial=0) for rows in self._by_hour[:-1])])
        return np.asarray(latest_s > np.arange(self.count) * HOUR_S + _BACKLOG_S)

    def measured(self, ttft_p99_s: float | None, tpot_p99_s: float | None) -> tuple[Array, Array]:
        """Values and their limits, by measure: a row for each hour, and then one for the whole replay."""
        targets_s, run = (ttft_p99_s or np.inf, tpot_p99_s or np.inf), self._run
        pairs = [[*self._limited(rows, targets_s), (0, 0), (0, 0)] for rows in self._by_hour]
        worn = sum(
            wears_out(tier.hardware, row) for tier, row in zip(run.layout.tiers, describe_tiers(run), strict=True)
        )
        pairs.append([*self._limited(self._all, targets_s, is_whole=True), (run.is_overloaded, 0), (worn, 0)])
        table = np.array(pairs, float)
        return table[..., 0], table[..., 1]

    def _latencies_s(self, rows: Array) -> tuple[Array, Array]:
        return self._times.latency_s[rows], self._tpots_s[rows][~np.isnan(self._tpots_s[rows])]

    def _limited(
        self, rows: Array, targets_s: tuple[float, float], is_whole: bool = False
    ) -> list[tuple[float, float]]:
        run, times, pairs = self._run, self._times.where(rows), []
        for times_s, target_s in zip(self._latencies_s(rows), targets_s, strict=True):
            is_few = len(times_s) < LEAST_FOR_P99 and not is_whole
            pairs.append((np.sort(times_s)[:-1].max(initial=0) if is_few else percentile(times_s, 99) or 0, target_s))
        pairs.append((times.standing_wait_s, times.limit_s) if len(rows) else (0, 0))
        pairs.append((int(times.has_failed.sum()), FAILED_SHARE * len(rows)))
        if run.layout.system.budgets:
            chosen, counts = np.zeros(len(run.is_refused), bool), len(rows) >= LEAST_FOR_P99 or is_whole
            chosen[rows] = True
            pairs += [((row["value"] or 0) * counts, row["limit"]) for row in describe_budgets(run, chosen)]
        return pairs

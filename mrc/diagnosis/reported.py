"""`reported-gap`: the engine reported far fewer hits than the prompts allow."""

from functools import cached_property

import numpy as np

from mrc.analysis.summary import reporting_rows, shows_no_sharing
from mrc.diagnosis.falls import Hits, age_bins, distance_bins
from mrc.diagnosis.gap import Gap
from mrc.diagnosis.gap_causes import CAPACITY, OFF, RESTART, ROUTING, TTL, Fit, GapFitter, runs_by_node
from mrc.diagnosis.scope import Located, locate_fall, locate_restart
from mrc.fleet.setup import Simulator
from mrc.jit.arrays import Array
from mrc.policies.workload import PrefixWorkload

_SCOPES = ("node", "model", "tenant")
_LEAST_REPORTS = 20
#: "Far fewer" is at most this share of what was expected.
_FAR_FEWER = 0.75
#: The same, where requests cannot be matched with like ones.
_ABRUPT = 0.6
#: A cause is plain if it leaves no more of the squared gap.
_PLAIN_ERROR = 0.1
#: Of all reported input tokens. A restart is over soon, and a node or a tenant may be small.
_LEAST_SHARE, _LEAST_SHARE_IF_PLAIN = 0.03, 0.002
#: More traffic in the same cache lowers its hits as a matter of course, so that has to cost more.
_LEAST_SHARE_OF_LOAD = 0.1


class Reports:
    """The requests for which the engine logged its cached tokens."""

    def __init__(self, workload: PrefixWorkload, seen_before: Array) -> None:
        self._workload, self._rows = workload, reporting_rows(workload)
        self._has_prompts, self._inputs = not shows_no_sharing(workload), workload.steps.input_tokens[self._rows]
        allowed = seen_before[self._rows] if self._has_prompts else self._inputs
        # What a warm cache hits beyond the log's own reuse must not hide a loss elsewhere.
        got = np.minimum(workload.trace.numbers("cached_tokens", np.int64)[self._rows], allowed)
        self._by_age = Hits(got.astype(float), allowed.astype(float), age_bins(workload)[self._rows])
        self._node_runs = runs_by_node(workload) if self._has_prompts else None
        by_distance = (distance_bins(workload, runs)[self._rows] for runs in (workload.runs, self._node_runs) if runs)
        #: A cache with a TTL goes by age, and one that is short of room by distance: in the fleet, or on each node.
        self._binnings = [self._by_age, *(self._by_age._replace(bins=bins) for bins in by_distance)]
        labels = {column: workload.trace.labels(column) for column in _SCOPES}
        self._codes = {column: codes[self._rows] for column, (codes, names) in labels.items() if names[1:]}

    @classmethod
    def of(cls, simulator: Simulator) -> "Reports | None":
        """None if they are too few to judge by."""
        workload = simulator.workload
        if not isinstance(workload, PrefixWorkload) or len(reporting_rows(workload)) < _LEAST_REPORTS:
            return None
        return cls(workload, simulator.runner.reuse().seen_before)

    def shortfall(self, replayed: Array) -> float:
        """How far a replay's hits, by scored row, are below those that the engine reported outside of any fall."""
        healthy = self._by_age.got.sum() + (self.fall.lost if self.fall else 0)
        return float(healthy - self._own(replayed).sum())

    def gap(self, replayed: Array, *, is_assumed: bool) -> Gap | None:
        """A system that was given explains a fall that its replay has too."""
        fall = self.fall
        if fall and not is_assumed:
            in_replay = self._by_age._replace(got=self._own(replayed).astype(float))
            is_inside = np.isin(self._rows, fall.rows)
            if (in_replay.expected(~is_inside) - in_replay.got)[is_inside].sum() > _FAR_FEWER * fall.lost:
                fall = None
        return fall or self._abrupt(self._own(replayed)) or self._restart() or self._steady(self._own(replayed))

    def _own(self, by_scored_row: Array) -> Array:
        return np.asarray(by_scored_row[self._rows - self._workload.first_scored])

    @cached_property
    def _least_scattered(self) -> Hits:
        return min(self._binnings, key=Hits.scatter)

    @cached_property
    def _fits_throughout(self) -> list[Fit]:
        return self._fitter(np.ones(len(self._rows), bool), self._by_age.allowed).fits(has_begun=False)

    def _abrupt(self, replayed: Array) -> Gap | None:
        """A short log, or an early fall, has too few like requests before it. Then the replay is the measure."""
        got = self._by_age.got
        unmatched = Hits(got, np.maximum(replayed, got), np.zeros(len(got), np.int32))
        gap = self._fall_of(unmatched) if self._has_prompts else None
        if not gap or gap.cause == OFF:
            return gap
        is_deep = gap.got.sum() <= _ABRUPT * gap.expected.sum() and gap.lost >= _LEAST_SHARE * self._inputs.sum()
        # A small cache, too, hits all that it might until it is full.
        is_filling = any(fit.error <= _PLAIN_ERROR for fit in self._fits_throughout)
        return gap if is_deep and not is_filling else None

    def _steady(self, replayed: Array) -> Gap | None:
        got = self._by_age.got
        is_large = replayed.sum() - got.sum() >= _LEAST_SHARE * self._inputs.sum()
        if not (self._has_prompts and is_large and got.sum() <= _FAR_FEWER * replayed.sum()):
            return None
        return Gap(self._workload, self._rows, got, replayed, self._fits_throughout, {}, measure="a replay hits")

    @cached_property
    def fall(self) -> Gap | None:
        """Against what like requests hit at other times, or on other nodes, models or tenants."""
        gap = self._fall_of(self._least_scattered)
        if gap and gap.cause == ROUTING:
            # Worse routing lengthens the distances on each node, which would excuse a part of its loss.
            return self._fall_of(min(self._binnings[:2], key=Hits.scatter), [Fit(ROUTING, 0)]) or gap
        if gap or self._least_scattered is self._by_age:
            return gap
        gap = self._fall_of(self._by_age)
        return gap if gap and gap.since_s and gap.lost >= _LEAST_SHARE_OF_LOAD * self._inputs.sum() else None

    def _fall_of(self, hits: Hits, fits: list[Fit] | None = None) -> Gap | None:
        found = locate_fall(hits, self._codes, compares_labels=self._has_prompts)
        return found and self._gap_of(hits, found, fits or [])

    def _restart(self) -> Gap | None:
        runs, oldest = self._workload.runs, np.arange(len(self._workload.steps))
        hits = self._least_scattered
        np.minimum.at(oldest, runs.step, runs.previous_step)
        since_rows = np.searchsorted(self._rows, oldest[self._rows], "right")
        if not (self._has_prompts and (found := locate_restart(hits, self._codes.get("node"), since_rows))):
            return None
        fit = self._fitter(found.is_inside, hits.expected(found.is_outside)).restart_at(int(self._rows[found.span[0]]))
        return self._gap_of(hits, found, [fit]) if fit.error <= _PLAIN_ERROR else None

    def _gap_of(self, hits: Hits, found: Located, fits: list[Fit]) -> Gap | None:
        is_inside, is_outside, is_member, scope, (start, stop) = found
        expected = hits.expected(is_outside)
        if hits.got[is_inside].sum() > _FAR_FEWER * expected[is_inside].sum():
            return None
        if self._has_prompts and not fits:
            fits = self._fitter(is_inside, expected).fits(has_begun=start > 0)
        cause = fits[0].cause if fits else None
        # Each replica has to see a shared prefix once, so a fleet that warms up misses more at first.
        if not start and stop < len(self._rows) and self._has_prompts and cause not in (OFF, TTL):
            return None
        if cause == RESTART:
            start = int(np.searchsorted(self._rows, fits[0].value))
            is_inside = self._straddling(int(fits[0].value)) & is_member
            expected = hits.expected(~is_inside & is_member)
        first, end = (int(self._rows[at]) if 0 < at < len(self._rows) else None for at in (start, stop))
        own = self._rows[is_inside], hits.got[is_inside], expected[is_inside]
        gap = Gap(self._workload, *own, fits if self._has_prompts else None, scope, first, end)
        is_plain = fits and fits[0].error <= _PLAIN_ERROR and (cause == RESTART or (scope and cause != CAPACITY))
        least = (_LEAST_SHARE_IF_PLAIN if is_plain else _LEAST_SHARE) * self._inputs.sum()
        return gap if gap.lost >= max(1, least) else None

    def _fitter(self, is_inside: Array, expected: Array) -> GapFitter:
        own = self._rows[is_inside], self._by_age.got[is_inside], expected[is_inside]
        return GapFitter(self._workload, self._node_runs, *own)

    def _straddling(self, row: int) -> Array:
        runs = self._workload.runs
        return np.isin(self._rows, runs.step[(runs.previous_step < row) & (runs.step >= row)])

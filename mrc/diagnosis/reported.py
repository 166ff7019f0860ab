"""`reported-gap`: the engine reported far fewer hits than the prompts allow."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from mrc.analysis.summary import reporting_rows, shows_no_sharing
from mrc.diagnosis.falls import Hits, age_bins, distance_bins
from mrc.diagnosis.gap_causes import CAPACITY, OFF, RESTART, ROUTING, TTL, Fit, GapFitter, runs_by_node
from mrc.diagnosis.result import Evidence
from mrc.diagnosis.scope import Located, locate_fall, locate_restart
from mrc.fleet.setup import Simulator
from mrc.jit.arrays import Array
from mrc.policies.workload import PrefixWorkload
from mrc.units import format_duration

_SCOPES = ("node", "model", "tenant")
_NAMED_LABELS, _LEAST_REPORTS = 5, 20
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

_CAUSES = {
    OFF: (
        "Next to nothing hit, not even what was just used: caching is off, or its count is not reported.",
        "Check that prefix caching is on, and that the engine and any gateway pass the cached tokens on.",
    ),
    RESTART: (
        "A restart fits: what was cached before then missed, and what was cached since hit.",
        "Drain a replica before it restarts, or keep KV in a tier that outlives it.",
    ),
    ROUTING: (
        "Routing fits: requests miss as if they reached a replica that has not seen their prefix.",
        "Route by prefix or by session, and check that the router still sees the caches.",
    ),
    TTL: ("A TTL of about {ttl} fits: later reuses miss, and earlier ones hit.", "Lengthen the TTL."),
    CAPACITY: (
        "A smaller cache fits, or more traffic for its size: reuses miss behind about {tokens} other tokens{place}.",
        "Check the room for KV and the offload tiers. `mrc plan` says whether more pays.",
    ),
    None: (
        "No single one of a restart, routing, a TTL or a smaller cache fits.",
        "Look for a cache salt, an adapter or a chat template that the log does not show.",
    ),
}
_WITHOUT_PROMPTS = (
    "The log has no prompts, so it cannot tell whether they changed or the cache did.",
    "Record the traffic with `mrc record`, and diagnose that.",
)
_CAUSE_NAMES = {RESTART: "a restart", ROUTING: "routing", TTL: "a TTL", CAPACITY: "a smaller cache"}


class Gap(NamedTuple):
    #: The scored rows that it concerns, with the tokens that each reported and should have.
    rows: Array
    got: Array
    expected: Array
    since_s: float | None
    #: The message and the remedy.
    advice: tuple[str, str]
    #: The part of the message that says what fits.
    cause: str
    evidence: Evidence

    @property
    def lost(self) -> int:
        return round(float((self.expected - self.got).sum()))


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
        self._names = {column: names for column, (_, names) in labels.items()}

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
            is_inside = np.isin(self._rows, fall.rows + self._workload.first_scored)
            if (in_replay.expected(~is_inside) - in_replay.got)[is_inside].sum() > _FAR_FEWER * fall.lost:
                fall = None
        return fall or self._abrupt(self._own(replayed)) or self._restart() or self._steady(self._own(replayed))

    def _own(self, by_scored_row: Array) -> Array:
        return np.asarray(by_scored_row[self._rows - self._workload.first_scored])

    @cached_property
    def _fits_throughout(self) -> list[Fit]:
        got, allowed, _ = self._by_age
        return GapFitter(self._workload, self._node_runs, self._rows, got, allowed).fits(has_begun=False)

    def _abrupt(self, replayed: Array) -> Gap | None:
        """A short log, or an early fall, has too few like requests before it. Then the replay is the measure."""
        got = self._by_age.got
        gap = (
            self._fall_of(Hits(got, np.maximum(replayed, got), np.zeros(len(got), np.int32)))
            if self._has_prompts
            else None
        )
        if not gap or gap.evidence["cause"] == OFF:
            return gap
        is_deep = gap.got.sum() <= _ABRUPT * gap.expected.sum() and gap.lost >= _LEAST_SHARE * self._inputs.sum()
        # A small cache, too, hits all that it might until it is full.
        is_filling = any(fit.error <= _PLAIN_ERROR for fit in self._fits_throughout)
        return gap if is_deep and not is_filling else None

    def _steady(self, replayed: Array) -> Gap | None:
        got, is_inside = self._by_age.got, np.ones(len(self._rows), bool)
        is_large = replayed.sum() - got.sum() >= _LEAST_SHARE * self._inputs.sum()
        if not (self._has_prompts and is_large and got.sum() <= _FAR_FEWER * replayed.sum()):
            return None
        return self._described(
            is_inside, replayed, self._fits_throughout, {}, (0, len(got)), "a replay of the system hits"
        )

    @cached_property
    def fall(self) -> Gap | None:
        """Against what like requests hit at other times, or on other nodes, models or tenants."""
        gap = self._fall_of(hits := min(self._binnings, key=Hits.scatter))
        if gap and gap.evidence["cause"] == ROUTING:
            # Worse routing lengthens the distances on each node, which would excuse a part of its loss.
            return self._fall_of(min(self._binnings[:2], key=Hits.scatter), [Fit(ROUTING, 0)]) or gap
        if gap or hits is self._by_age:
            return gap
        gap = self._fall_of(self._by_age)
        return gap if gap and gap.since_s and gap.lost >= _LEAST_SHARE_OF_LOAD * self._inputs.sum() else None

    def _fall_of(self, hits: Hits, fits: list[Fit] | None = None) -> Gap | None:
        found = locate_fall(hits, self._codes, compares_labels=self._has_prompts)
        return found and self._gap_of(hits, found, fits or [])

    def _restart(self) -> Gap | None:
        runs, hits, oldest = (
            self._workload.runs,
            min(self._binnings, key=Hits.scatter),
            np.arange(len(self._workload.steps)),
        )
        np.minimum.at(oldest, runs.step, runs.previous_step)
        since_rows = np.searchsorted(self._rows, oldest[self._rows], "right")
        if not (self._has_prompts and (found := locate_restart(hits, self._codes.get("node"), since_rows))):
            return None
        expected, is_inside = hits.expected(found.is_outside), found.is_inside
        fitter = GapFitter(
            self._workload, self._node_runs, self._rows[is_inside], hits.got[is_inside], expected[is_inside]
        )
        fit = fitter.restart_at(int(self._rows[found.span[0]]))
        return self._gap_of(hits, found, [fit]) if fit.error <= _PLAIN_ERROR else None

    def _gap_of(self, hits: Hits, found: Located, fits: list[Fit]) -> Gap | None:
        is_inside, is_outside, is_member, scope, (start, stop) = found
        expected = hits.expected(is_outside)
        if hits.got[is_inside].sum() > _FAR_FEWER * expected[is_inside].sum():
            return None
        if self._has_prompts and not fits:
            fitter = GapFitter(
                self._workload, self._node_runs, self._rows[is_inside], hits.got[is_inside], expected[is_inside]
            )
            fits = fitter.fits(has_begun=start > 0)
        # Each replica has to see a shared prefix once, so a fleet that warms up misses more at first.
        if not start and stop < len(self._rows) and self._has_prompts and not (fits and fits[0].cause in (OFF, TTL)):
            return None
        if fits and fits[0].cause == RESTART:
            start = int(np.searchsorted(self._rows, fits[0].value))
            is_inside = self._straddling(int(fits[0].value)) & is_member
            expected = hits.expected(~is_inside & is_member)
        gap = self._described(is_inside, expected, fits, scope, (start, stop), "like requests otherwise hit")
        is_plain = (
            fits and (scope or fits[0].cause == RESTART) and fits[0].cause != CAPACITY and fits[0].error <= _PLAIN_ERROR
        )
        least = (_LEAST_SHARE_IF_PLAIN if is_plain else _LEAST_SHARE) * self._inputs.sum()
        return gap if gap.lost >= max(1, least) else None

    def _straddling(self, row: int) -> Array:
        runs = self._workload.runs
        return np.isin(self._rows, runs.step[(runs.previous_step < row) & (runs.step >= row)])

    def _described(
        self,
        is_inside: Array,
        expected: Array,
        fits: list[Fit],
        scope: dict[str, list[int]],
        span: tuple[int, int],
        against: str,
    ) -> Gap:
        workload, rows, got, expected = (
            self._workload,
            self._rows[is_inside],
            self._by_age.got[is_inside],
            expected[is_inside],
        )
        since_s, until_s = (
            None if workload.time_us is None or not 0 < at < len(self._rows) else workload.time_us[self._rows[at]] / 1e6
            for at in span
        )
        named = {column: [self._names[column][code] for code in codes] for column, codes in scope.items()}
        best, total = fits[0] if fits else None, float(self._inputs[is_inside].sum())
        ttl_s = float(f"{best.value:.2g}") if best and best.cause == TTL else None
        tokens = round(best.value) * workload.blocks.block_tokens if best and best.cause == CAPACITY else None
        evidence = Evidence(
            requests=len(rows),
            until_s=until_s and float(until_s),
            nodes=named.get("node"),
            models=named.get("model"),
            tenants=named.get("tenant"),
            cause=best and best.cause,
            causes_alike=[fit.cause for fit in fits[1:]],
            ttl_s=ttl_s,
            capacity_tokens=tokens,
        )
        cause, remedy = _CAUSES[best and best.cause] if self._has_prompts else _WITHOUT_PROMPTS
        place = " on their node" * bool(best and best.is_per_node)
        cause = cause.format(ttl=format_duration(ttl_s or 0), place=place, tokens=f"{float(f'{tokens or 0:.2g}'):,.0f}")
        if fits[1:]:
            cause += f" The log cannot tell that from {' or '.join(_CAUSE_NAMES[fit.cause] for fit in fits[1:])}."
        when = f"Since {format_duration(since_s)} in" if since_s else "From the start"
        when = "In a part of the log" if span[0] and not since_s else when
        when += f" and until {format_duration(until_s)}" if until_s else ""
        message = (
            f"{when}{_where(named)}, the engine reported hitting {got.sum() / total:.1%} in {len(rows):,} requests, "
            f"where {against} {expected.sum() / total:.1%}. {cause}"
        )
        return Gap(
            rows - workload.first_scored, got, expected, since_s and float(since_s), (message, remedy), cause, evidence
        )


def _where(named: dict[str, list[str | None]]) -> str:
    def listed(column: str, names: list[str | None]) -> str:
        more = f" and {len(names) - _NAMED_LABELS:,} more" * (len(names) > _NAMED_LABELS)
        return f"{column}{'s' * (len(names) > 1)} {', '.join(name or '(none)' for name in names[:_NAMED_LABELS])}{more}"

    return f", on {' and '.join(listed(*pair) for pair in named.items())}" if named else ""

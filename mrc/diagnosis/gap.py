"""A gap between reported and expected hits, and its words."""

from typing import NamedTuple

from mrc.diagnosis.gap_causes import CAPACITY, OFF, RESTART, ROUTING, TTL, Fit
from mrc.diagnosis.result import Evidence
from mrc.diagnosis.scope import Scope
from mrc.jit.arrays import Array
from mrc.policies.workload import PrefixWorkload
from mrc.units import format_duration

_NAMED_LABELS = 5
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
    workload: PrefixWorkload
    #: The requests that it concerns, with the tokens that each reported and should have.
    rows: Array
    got: Array
    expected: Array
    #: The best first. None where the log has no prompts to fit a cause to.
    fits: list[Fit] | None
    scope: Scope
    #: The first request, and the one after the last. None if it was there from the start, or lasts.
    first_row: int | None = None
    end_row: int | None = None
    measure: str = "like requests otherwise hit"

    @property
    def lost(self) -> int:
        return round(float((self.expected - self.got).sum()))

    @property
    def cause(self) -> str | None:
        return self.fits[0].cause if self.fits else None

    @property
    def since_s(self) -> float | None:
        return self._time_s(self.first_row)

    @property
    def evidence(self) -> Evidence:
        value, named = self.fits[0].value if self.fits else 0, self._named()
        return Evidence(
            requests=len(self.rows),
            until_s=self._time_s(self.end_row),
            nodes=named.get("node"),
            models=named.get("model"),
            tenants=named.get("tenant"),
            cause=self.cause,
            causes_alike=[fit.cause for fit in (self.fits or [])[1:]],
            ttl_s=_rounded(value) if self.cause == TTL else None,
            capacity_tokens=round(value) * self.workload.blocks.block_tokens if self.cause == CAPACITY else None,
        )

    @property
    def message(self) -> str:
        when = "From the start" if self.first_row is None else "In a part of the log"
        when = f"Since {format_duration(self.since_s)} in" if self.since_s else when
        when += f" and until {format_duration(until_s)}" if (until_s := self._time_s(self.end_row)) else ""
        total = float(self.workload.steps.input_tokens[self.rows].sum())
        return (
            f"{when}{_where(self._named())}, the engine reported hitting {self.got.sum() / total:.1%} in "
            f"{len(self.rows):,} requests, where {self.measure} {self.expected.sum() / total:.1%}. {self.what_fits}"
        )

    @property
    def what_fits(self) -> str:
        if not self.fits:
            return self._advice[0]
        evidence = self.evidence
        text = self._advice[0].format(
            ttl=format_duration(evidence["ttl_s"] or 0),
            tokens=f"{_rounded(evidence['capacity_tokens'] or 0):,.0f}",
            place=" on their node" * self.fits[0].is_per_node,
        )
        alike = " or ".join(_CAUSE_NAMES[cause] for cause in evidence["causes_alike"])
        return f"{text} The log cannot tell that from {alike}." if alike else text

    @property
    def remedy(self) -> str:
        return self._advice[1]

    @property
    def _advice(self) -> tuple[str, str]:
        return _WITHOUT_PROMPTS if self.fits is None else _CAUSES[self.cause]

    def _time_s(self, row: int | None) -> float | None:
        return None if row is None or self.workload.time_us is None else int(self.workload.time_us[row]) / 1e6

    def _named(self) -> dict[str, list[str | None]]:
        labels = self.workload.trace.labels
        return {column: [labels(column)[1][code] for code in codes] for column, codes in self.scope.items()}


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _where(named: dict[str, list[str | None]]) -> str:
    def listed(column: str, names: list[str | None]) -> str:
        more = f" and {len(names) - _NAMED_LABELS:,} more" * (len(names) > _NAMED_LABELS)
        return f"{column}{'s' * (len(names) > 1)} {', '.join(name or '(none)' for name in names[:_NAMED_LABELS])}{more}"

    return f", on {' and '.join(listed(*pair) for pair in named.items())}" if named else ""

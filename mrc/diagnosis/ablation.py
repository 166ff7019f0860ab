"""Follow remedies one after another, and credit each with what its replay gains."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Unpack

from mrc.diagnosis.falls import Hits, age_bins, find_fall
from mrc.diagnosis.prompts import ROLLOUT
from mrc.diagnosis.result import CheckedCause, ColdMisses, Evidence, Finding
from mrc.diagnosis.variant import Change, Variant
from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.policies.workload import ObjectWorkload, Workload
from mrc.pricing.bill import Bill, NodeTime, per_month
from mrc.replay.scoring import scored_duration_s
from mrc.results import ratio

#: A cause is raised if it costs this share of all tokens. A rollout is over soon, so it counts sooner.
_LEAST_SHARE, _LEAST_ROLLOUT_SHARE = 0.03, 0.002
#: What depends on a system that was only assumed has to cost more.
_LEAST_SHARE_IF_ASSUMED = 0.1
#: A loss has a beginning if this share of it lies in one fall.
_IN_ONE_FALL = 0.6

#: What is wrong, and its remedy.
Advice = tuple[str, str]


class Remedy(NamedTuple):
    text: str
    change: Change


class Gain(NamedTuple):
    tokens: int
    saved_s: float
    since_s: float | None = None
    oracle_tokens: int | None = None
    after: tuple[str, ...] = ()
    simulate_args: list[str] | None = None


class Ablation:
    def __init__(self, first: Variant, *, is_assumed: bool = False) -> None:
        #: `now` has followed the remedy of each finding so far.
        self.first = self.before_last = self.now = first
        self.is_assumed = is_assumed
        self.findings: dict[str, Finding] = {}
        self._checked: dict[str, CheckedCause] = {}

    def least_tokens(self, kind: str) -> float:
        least = _LEAST_ROLLOUT_SHARE if kind == ROLLOUT else _LEAST_SHARE
        least = _LEAST_SHARE_IF_ASSUMED if self.is_assumed and kind in ("capacity", "one-hit-wonders") else least
        return max(1, least * self.first.run.total)

    def follow(
        self,
        kind: str,
        message: str,
        remedies: Iterable[Remedy],
        oracle: Change | None = None,
        **evidence: Unpack[Evidence],
    ) -> None:
        """Go on with the best of `remedies`, if it gains enough on top of those so far. The first wins a tie.

        It is credited with what it gains alone, unless only those let it gain. `oracle` takes the cause away whole.
        """
        before, tried = self.now, []
        for remedy in remedies:
            # A policy may not suit the trace, nor a size the engine.
            with suppress(MrcError):
                variant = before.changed(remedy.change, kind)
                tried.append((variant.hits - before.hits, remedy, variant))
        if (gained := max((each[0] for each in tried), default=0)) < self.least_tokens(kind):
            self.check(kind, gained, oracle and max(0, gained, before.gain(oracle)))
            return
        _, remedy, after = max(tried, key=lambda each: each[0])
        self.before_last, self.now = before, after
        if before is not self.first:
            with suppress(MrcError):
                alone = self.first.changed(remedy.change, kind)
                if alone.hits - self.first.hits >= self.least_tokens(kind):
                    before, after = self.first, alone
        gained = after.hits - before.hits
        since_s = began_s(after.simulator.workload, before.row_hits, after.row_hits)
        arguments = None if after.is_rewritten else after.simulate_args
        oracle_tokens = oracle and max(before.gain(oracle), gained)
        gain = Gain(gained, before.saved_s(after), since_s, oracle_tokens, before.mended, arguments)
        self.note(kind, gain, (message, remedy.text), **evidence)

    def check(self, kind: str, tokens: int = 0, oracle_tokens: int | None = None) -> None:
        if kind not in self.findings:
            earlier = self._checked[kind]["tokens_lost"] if kind in self._checked else None
            tokens = max(tokens, earlier or 0)
            self._checked[kind] = CheckedCause(kind=kind, tokens_lost=tokens, oracle_tokens=oracle_tokens, raised=False)

    def note(self, kind: str, gain: Gain, advice: Advice, is_raised: bool = False, **details: Unpack[Evidence]) -> None:
        """For what was measured in a way of its own."""
        tokens, (message, remedy) = max(0, gain.tokens), advice
        self.check(kind, tokens, gain.oracle_tokens)
        if (is_raised or tokens >= self.least_tokens(kind)) and kind not in self.findings:
            self._checked[kind] |= {"tokens_lost": tokens, "raised": True}
            worth = self.worth(tokens, gain.saved_s)
            self.findings[kind] = {
                "kind": kind,
                "message": message,
                "remedy": remedy,
                "tokens_lost": tokens,
                "share": worth["share"],
                "usd": worth["usd"],
                "usd_per_month": worth["usd_per_month"],
                "since_s": details["at_s"] if kind == ROLLOUT else gain.since_s,
                "after": list(gain.after),
                "oracle_tokens": gain.oracle_tokens,
                "simulate_args": gain.simulate_args,
                "is_upper_bound": False,
                **details,
            }

    def worth(self, tokens: int, node_s: float) -> ColdMisses:
        run = self.first.run
        bill = Bill(run.layout.node, NodeTime(max(0.0, node_s)), ownership=run.layout.system.ownership)
        usd = bill.usd if run.has_bytes else None
        # Clients set a pace of their own.
        duration_s = run.duration_s if self.first.system.scheduler.clients else scored_duration_s(run.workload)
        return ColdMisses(
            tokens=tokens, share=ratio(tokens, run.total), usd=usd, usd_per_month=per_month(usd, duration_s)
        )

    def ranked_findings(self) -> list[Finding]:
        return sorted(self.findings.values(), key=lambda row: (-row["tokens_lost"], -(row["usd"] or 0)))

    def checked(self, kinds: Iterable[str]) -> list[CheckedCause]:
        """A row for each of `kinds`, and for any other that was measured."""
        unmeasured = {
            kind: CheckedCause(kind=kind, tokens_lost=None, oracle_tokens=None, raised=False) for kind in kinds
        }
        return list((unmeasured | self._checked).values())


def began_s(workload: Workload, got: Array, wanted: Array) -> float | None:
    """When the scored rows began to get less than they might. None if they always did."""
    if workload.time_us is None or workload.has_modelled_times:
        return None
    fall = find_fall(Hits(got.astype(float), wanted.astype(float), age_bins(workload)[workload.scored_rows]))
    if not (fall and fall.start and fall.lost >= _IN_ONE_FALL * (wanted.sum() - got.sum())):
        return None
    time_us = workload.steps.per_access(workload.time_us) if isinstance(workload, ObjectWorkload) else workload.time_us
    return int(time_us[workload.scored_rows][fall.start]) / 1e6

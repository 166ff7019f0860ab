"""What was paid for avoidable misses, and for writes that nothing read."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mrc.billing.logged import Logged
from mrc.billing.replay import Replayed, Replayer, Setting
from mrc.billing.result import Finding
from mrc.billing.tariff import SHORT, UNCACHED
from mrc.billing.traffic import Traffic
from mrc.curves.splicing import common_prefixes
from mrc.diagnosis.prompts import ROLLOUT, VOLATILE, Fault, broken_prefix
from mrc.diagnosis.result import REPORTED_GAP
from mrc.jit.arrays import Array
from mrc.pricing.api_bill import premium_usd
from mrc.results import ratio
from mrc.trace import PrefixTrace
from mrc.trace.caveats import FROM_LENGTHS
from mrc.units import format_duration

#: The kinds whose remedy is to send other prompts. It costs nothing at the provider, so their dollars are a saving.
OF_PROMPTS = (VOLATILE, ROLLOUT, "prefix-changed", "model-change")
#: A pause is just past the lifetime if it is within this many.
_JUST_PAST = 2
#: Clients move a reminder or a breakpoint by fewer tokens from turn to turn.
_SLACK_TOKENS = 1024
#: Of the last prompt. Another model's tokenizer counts the same history a little shorter.
_CARRIED_SHARE = 0.8
#: Of the bill.
_LEAST_SHARE = 0.001

#: A message and a remedy, or what makes them from the rows that are concerned.
_Advice = tuple[str, str] | Callable[[Array], tuple[str, str]]


class Findings:
    """Each cause is credited only with tokens that were not read, and that no cause before it explains."""

    def __init__(self, replayer: Replayer, setting: Setting, replayed: Replayed, logged: Logged | None) -> None:
        """`replayed` is of `setting`. It stands in for the usage of requests that reported none."""
        self._replayer, self._traffic, self._tariff = replayer, replayer.traffic, replayer.tariff
        self._setting, self._replayed, self._usage = setting, replayed, replayed.usage
        if logged:
            self._usage = logged.usage.where(logged.is_reported, replayed.usage)
        self._slack_tokens = np.maximum(_SLACK_TOKENS, 2 * self._traffic.trace.sharing_step_tokens())
        self._reached_tokens = self._usage.read_tokens.copy()
        self._ttl_s = self._tariff.ttl_s(setting.choices)

    def find(self, in_text: Fault | None, bill_usd: float) -> list[Finding]:
        found = [*self._faults(in_text), self._pauses(), self._under_minimum(), *self._changes()]
        found += [self._reported_gap(), self._unread()]
        large = [row for row in found if row and row["usd"] > _LEAST_SHARE * bill_usd]
        return sorted(({**row, "share": ratio(row["usd"], bill_usd)} for row in large), key=lambda row: -row["usd"])

    def _missed(self, kind: str, wanted_tokens: Array, advise: _Advice) -> Finding | None:
        lost = (np.minimum(wanted_tokens, self._traffic.input_tokens) - self._reached_tokens).clip(0)
        self._reached_tokens += lost
        return self._finding(kind, lost, self._tariff.rates.read, advise)

    def _finding(self, kind: str, lost: Array, rate: Array, advise: _Advice) -> Finding | None:
        if not len(rows := np.flatnonzero(lost)):
            return None
        usd = float(premium_usd(lost, self._usage, self._tariff.rates, rate).sum())
        message, remedy = advise(rows) if callable(advise) else advise
        return Finding(
            kind=kind,
            message=message,
            remedy=remedy,
            requests=len(rows),
            tokens_lost=int(lost.sum()),
            usd=usd,
            share=None,
        )

    def _gained(self, setting: Setting) -> Array:
        """What a request reads under `setting`, where that is more than in the replay of its own."""
        reads = self._replayer.replay(setting).usage.read_tokens
        return np.asarray(reads * (reads > self._replayed.usage.read_tokens))

    def _faults(self, in_text: Fault | None) -> Iterator[Finding | None]:
        """Those that `mrc diagnose` finds. They are replayed with caching on, since they would spoil it."""
        choices, replayer = self._setting.choices, self._replayer
        setting = replace(self._setting, choices=self._tariff.offered(np.where(choices == UNCACHED, SHORT, choices)))
        for kind in VOLATILE, ROLLOUT:
            fault = in_text if in_text and kind == VOLATILE else broken_prefix(replayer.traffic.workload, kind)
            if fault and isinstance(fault.mended, PrefixTrace):
                before = replayer.replay(setting).usage.read_tokens
                replayer = Replayer(Traffic(fault.mended, self._traffic.time_us), self._tariff)
                reads = replayer.replay(setting).usage.read_tokens
                message, remedy = fault.advice
                advice = message, remedy + " Then turn caching on." * bool((choices == UNCACHED).all())
                yield self._missed(kind, reads * (reads > before), advice)

    def _pauses(self) -> Finding | None:
        def advise(rows: Array) -> tuple[str, str]:
            ttl_s = float(np.quantile(self._ttl_s[rows], 0.5, method="lower"))
            return (
                f"Requests came back after their cache had expired, but within {_JUST_PAST} times its lifetime "
                f"(mostly {format_duration(ttl_s)}).",
                "Use a longer lifetime, or keep-alive pings. The scenarios show what each saves after its own cost.",
            )

        return self._missed(
            "pause-past-lifetime", self._gained(replace(self._setting, lifetime_factor=_JUST_PAST)), advise
        )

    def _under_minimum(self) -> Finding | None:
        def advise(rows: Array) -> tuple[str, str]:
            least = self._tariff.min_tokens[rows]
            limits = " to ".join(f"{tokens:,}" for tokens in sorted({least.min(), least.max()}))
            return (
                f"Requests repeat a prefix that is too short to be cached: the minimum is {limits} tokens.",
                "Put what they share first, so that it passes the minimum, or use a model with a lower one.",
            )

        return self._missed("under-minimum", self._gained(replace(self._setting, has_minimum=False)), advise)

    def _changes(self) -> Iterator[Finding | None]:
        """Turns that came within the lifetime, and could not read what the turn before them had cached."""
        traffic, prompts = self._traffic, self._traffic.input_tokens
        assert traffic.time_us is not None
        before, models = traffic.workload.follows, traffic.trace.labels("model")[0]
        is_live = (before >= 0) & (traffic.time_us - traffic.time_us[before] <= self._ttl_s[before] * 1e6)
        # In an inferred conversation, the turn before may be another user's with the same document.
        is_live &= traffic.workload.clients_of == traffic.workload.clients_of[before]
        is_live &= (traffic.is_subagent == traffic.is_subagent[before]) & (self._replayed.cached_tokens > 0)
        cached = np.minimum(self._replayed.cached_tokens[before], prompts) * is_live
        slack = self._slack_tokens
        is_missed, is_same_model = self._reached_tokens + slack <= cached, models == models[before]
        has_prompts = all(warning.code != FROM_LENGTHS for warning in traffic.trace.provenance.coded_warnings)
        if has_prompts:
            is_parted = common_prefixes(traffic.trace.paths(), before)[0] + slack <= cached
        else:
            # Only a provider that promises hits shows by a miss that the prompt changed.
            is_parted = ~self._tariff.is_best_effort(self._setting.choices)
        advice = (
            "Turns came in time and were no shorter than the turn before, but did not read all that it had cached."
            + " Their prompts part from it." * has_prompts,
            "Keep the tools, system prompt, thinking settings and earlier turns fixed; only append.",
        )
        is_changed = is_missed & is_same_model & is_parted & (prompts >= prompts[before])
        yield self._missed("prefix-changed", cached * is_changed, advice)
        is_carried = prompts >= _CARRIED_SHARE * prompts[before]
        advice = (
            "Conversations changed their model while the cache was warm, and a cache holds for one model alone.",
            "Change the model between conversations, or give the other model a short task of its own.",
        )
        yield self._missed("model-change", cached * (is_missed & ~is_same_model & is_carried), advice)

    def _reported_gap(self) -> Finding | None:
        def advise(rows: Array) -> tuple[str, str]:
            message = "The log read less than a replay of its setting does, and no other finding says why."
            if self._tariff.is_best_effort(self._setting.choices)[rows].any():
                message += " The provider promises no hit, so these may be its own misses, or prompts that changed."
                return message, "Keep prefixes fixed, and send a cache key where the API takes one."
            return (
                message,
                "Check that a gateway passes the marks on, and let one request answer before others fan out.",
            )

        reads = self._replayed.usage.read_tokens
        return self._missed(REPORTED_GAP, reads * (self._reached_tokens + self._slack_tokens <= reads), advise)

    def _unread(self) -> Finding | None:
        sources, reads = self._replayed.sources, self._replayed.usage.read_tokens
        used = reads.copy()
        np.maximum.at(used, sources[sources >= 0], reads[sources >= 0])
        unread = self._replayed.cached_tokens - np.maximum(used, self._usage.read_tokens)
        # What rounding leaves unread at a prompt's end is no waste.
        is_left = unread >= self._tariff.per_request(lambda offer: offer.rules.round_tokens)
        is_left &= unread >= self._traffic.trace.sharing_step_tokens()
        advice = (
            "No later request of the log read these writes. The dollars are their premium over plain input.",
            "Leave out the last breakpoint where no turn will follow, or none in time. Not all of those can be known.",
        )
        lost = np.minimum(unread, self._usage.written_tokens) * is_left
        return self._finding("unread-writes", lost, self._tariff.rates.input, advice)

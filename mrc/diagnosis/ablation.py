"""Take causes of misses away one after another, and credit each with what its replay gains."""

from typing import Any

import numpy as np

from mrc.catalog.system import System
from mrc.fleet.costs import Ledger
from mrc.fleet.layout import Layout
from mrc.fleet.setup import FleetSetup
from mrc.fleet.simulation import SimulationRun
from mrc.jit.arrays import Array
from mrc.pricing.bill import Bill, NodeTime, per_month
from mrc.replay.runner import Runner
from mrc.replay.scoring import scored_duration_s
from mrc.results import Row, ratio
from mrc.trace import Trace

#: A cause is raised if it costs this share of all tokens. A rollout is over soon, so it counts sooner.
_LEAST_SHARE, _LEAST_ROLLOUT_SHARE = 0.03, 0.002
#: What depends on a system that was only assumed has to cost more.
_LEAST_SHARE_IF_ASSUMED = 0.1


class Ablation:
    """The system and the trace, with each cause so far taken away."""

    def __init__(self, given: FleetSetup, system: System, runner: Runner, is_assumed: bool) -> None:
        self.given, self.system, self.runner, self.is_assumed = given, system, runner, is_assumed
        self.first = self.run = self.replay(system, runner)
        self.findings: dict[str, Row] = {}
        self.measured: dict[str, int] = {}

    def replay(self, system: System, runner: Runner, *, timed: bool = False) -> SimulationRun:
        """Routers go by load, so a fleet is replayed in time."""
        layout = self.given.lay_out(system, runner)
        return SimulationRun(runner, layout, timed=timed or is_routed_in_time(layout, runner))

    def saved_s(self, before: Array, after: Array) -> float:
        work = self.first.layout.work
        assert work is not None
        before_s, after_s = (work.prefill_s(np.minimum(cached, work.input_tokens)) for cached in (before, after))
        return before_s - after_s

    def remove(
        self,
        kind: str,
        words: tuple[str, str],
        system: System | None = None,
        trace: Trace | None = None,
        **evidence: Any,
    ) -> None:
        """Go on without the cause, if that gains anything."""
        runner = self.runner if trace is None else self.given.derive(trace, warmup=self.runner.workload.first_scored)
        before, after = self.run, self.replay(system or self.system, runner)
        lost = cache_hits(after) - cache_hits(before)
        saved_s = Ledger(before).time.waiting_s - Ledger(after).time.waiting_s
        if before.outcome.prompts is not None:
            saved_s += self.saved_s(before.cached_tokens, after.cached_tokens)
        self.note(kind, lost, saved_s, words, **evidence)
        if lost > 0:
            self.system, self.runner, self.run = system or self.system, runner, after

    def note(
        self, kind: str, lost: int, saved_s: float, words: tuple[str, str], *, is_raised: bool = False, **evidence: Any
    ) -> None:
        self.measured[kind] = lost = self.measured.get(kind, 0) + max(0, lost)
        least = _LEAST_ROLLOUT_SHARE if kind == "rollout" else _LEAST_SHARE
        least = _LEAST_SHARE_IF_ASSUMED if self.is_assumed and kind in ("capacity", "one-hit-wonders") else least
        if (is_raised or lost >= max(1, least * self.first.total)) and kind not in self.findings:
            saved = Bill(self.first.layout.node, NodeTime(max(0.0, saved_s)), ownership=None)
            usd, (message, remedy) = saved.usd if self.first.has_bytes else None, words
            self.findings[kind] = {
                "kind": kind,
                "message": message,
                "remedy": remedy,
                "tokens_lost": lost,
                "share": ratio(lost, self.first.total),
                "usd": usd,
                "usd_per_month": per_month(usd, scored_duration_s(self.first.workload)),
                "is_upper_bound": False,
            } | evidence


def is_routed_in_time(layout: Layout, runner: Runner) -> bool:
    return layout.design.nodes > 1 and scored_duration_s(runner.workload) is not None


def cache_hits(run: SimulationRun) -> int:
    """A read from a complete store is a miss of every cache."""
    return int(run.counts[:, : -2 if run.layout.design.tiers[-1].is_complete else -1].sum())

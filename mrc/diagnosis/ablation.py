"""Take causes of misses away one after another, and credit each with what its replay gains."""

from typing import Unpack

import numpy as np

from mrc.catalog.system import System
from mrc.diagnosis.result import Evidence, Finding
from mrc.fleet.costs import Ledger
from mrc.fleet.setup import Simulator
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.work import prefill_node_s
from mrc.jit.arrays import Array
from mrc.pricing.bill import Bill, NodeTime, per_month
from mrc.replay.scoring import scored_duration_s
from mrc.results import ratio
from mrc.trace import Trace

#: A cause is raised if it costs this share of all tokens. A rollout is over soon, so it counts sooner.
_LEAST_SHARE, _LEAST_ROLLOUT_SHARE = 0.03, 0.002
#: What depends on a system that was only assumed has to cost more.
_LEAST_SHARE_IF_ASSUMED = 0.1

#: What is wrong, and its remedy.
Advice = tuple[str, str]


class Ablation:
    """The system and the trace, with each cause so far taken away."""

    def __init__(self, simulator: Simulator, system: System, *, is_assumed: bool = False) -> None:
        self.simulator, self.system, self.is_assumed = simulator, system, is_assumed
        self.first = self.run = replay(simulator, system)
        self.findings: dict[str, Finding] = {}
        self.measured: dict[str, int] = {}

    @property
    def _duration_s(self) -> float | None:
        """Clients set a pace of their own."""
        return self.first.duration_s if self.system.scheduler.clients else scored_duration_s(self.first.workload)

    def saved_s(self, before: Array, after: Array) -> float:
        layout, inputs = self.first.layout, self.first.served.input_tokens
        before_s, after_s = (prefill_node_s(layout, np.minimum(cached, inputs), inputs) for cached in (before, after))
        return before_s - after_s

    def remove(
        self,
        kind: str,
        advice: Advice,
        system: System | None = None,
        trace: Trace | None = None,
        **evidence: Unpack[Evidence],
    ) -> None:
        """Go on without the cause, if that gains anything."""
        system, simulator = system or self.system, self.simulator
        simulator = simulator if trace is None else simulator.with_trace(trace, warmup=simulator.workload.first_scored)
        before, after = self.run, replay(simulator, system)
        lost = cache_hits(after) - cache_hits(before)
        saved_s = Ledger(before).work.waiting_s - Ledger(after).work.waiting_s
        if before.outcome.prompts is not None:
            saved_s += self.saved_s(before.cached_tokens, after.cached_tokens)
        self.note(kind, lost, saved_s, advice, **evidence)
        if lost > 0:
            self.system, self.simulator, self.run = system, simulator, after

    def note(
        self, kind: str, lost: int, saved_s: float, advice: Advice, is_raised: bool = False, **details: Unpack[Evidence]
    ) -> None:
        self.measured[kind] = lost = self.measured.get(kind, 0) + max(0, lost)
        least = _LEAST_ROLLOUT_SHARE if kind == "rollout" else _LEAST_SHARE
        least = _LEAST_SHARE_IF_ASSUMED if self.is_assumed and kind in ("capacity", "one-hit-wonders") else least
        if (is_raised or lost >= max(1, least * self.first.total)) and kind not in self.findings:
            saved = Bill(self.first.layout.node, NodeTime(max(0.0, saved_s)), ownership=None)
            usd, (message, remedy) = saved.usd if self.first.has_bytes else None, advice
            self.findings[kind] = {
                "kind": kind,
                "message": message,
                "remedy": remedy,
                "tokens_lost": lost,
                "share": ratio(lost, self.first.total),
                "usd": usd,
                "usd_per_month": per_month(usd, self._duration_s),
                "is_upper_bound": False,
                **details,
            }


def replay(simulator: Simulator, system: System) -> SimulationRun:
    """Routers go by load, so several ranks are replayed in time. So are clients, who set the order."""
    layout = simulator.lay_out(system)
    is_routed = layout.params.ranks > 1 and scored_duration_s(layout.workload) is not None
    return SimulationRun(layout, timed=is_routed or system.scheduler.clients is not None)


def cache_hits(run: SimulationRun) -> int:
    """A read from a complete store is a miss of every cache."""
    return run.hits - run.tier_hits[-1] * run.layout.has_backing_store

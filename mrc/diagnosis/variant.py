"""One replay of a diagnosis: the options and the trace, with some remedies followed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mrc.catalog.system import System
from mrc.catalog.systems import load_system
from mrc.fleet.costs import Ledger
from mrc.fleet.setup import Simulator
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.work import prefill_node_s
from mrc.jit.arrays import Array
from mrc.options.serving import FleetOptions
from mrc.policies.workload import PrefixWorkload
from mrc.replay.scoring import scored_duration_s
from mrc.results import ratio
from mrc.trace import Trace


class Change(NamedTuple):
    """Options as the user would give them. Those of `tier` come after the given ones."""

    options: Mapping[str, Any] = {}
    #: Makes the trace that goes with them, from the variant that is changed. None keeps that one's.
    rewrite: Callable[["Variant"], Trace | None] | None = None
    #: Whether the options alone would give that trace.
    is_in_options: bool = False

    def then(self, other: "Change") -> "Change":
        """The options of both."""
        tiers = (*self.options.get("tier", ()), *other.options.get("tier", ()))
        return self._replace(options={**self.options, **other.options, "tier": tiers})


@dataclass(frozen=True)
class Variant:
    simulator: Simulator
    options: FleetOptions
    #: The kinds of finding whose remedies were followed.
    mended: tuple[str, ...] = ()
    #: No flag gives its trace.
    is_rewritten: bool = False
    _gains: dict[object, int] = field(default_factory=dict, init=False, repr=False, compare=False)

    def changed(self, change: Change, kind: str | None = None) -> "Variant":
        tiers = {"tier": (*self.options.tier, *change.options["tier"])} if "tier" in change.options else {}
        options, simulator = self.options.changed(**{**change.options, **tiers}), self.simulator
        trace = change.rewrite(self) if change.rewrite else None
        if trace is not None or options.block_size != self.options.block_size:
            rules = {"warmup": simulator.workload.first_scored, "block_size": options.block_size}
            simulator = simulator.with_trace(simulator.workload.trace if trace is None else trace, **rules)
        is_rewritten = self.is_rewritten or (trace is not None and not change.is_in_options)
        mended = (*self.mended, kind) if kind else self.mended
        return replace(self, simulator=simulator, options=options, mended=mended, is_rewritten=is_rewritten)

    @cached_property
    def system(self) -> System:
        return load_system(self.options, self.simulator.setup.catalog)

    @cached_property
    def run(self) -> SimulationRun:
        """Routers go by load, so several ranks are replayed in time. So are clients, who set the order."""
        layout = self.simulator.lay_out(self.system)
        is_routed = layout.params.ranks > 1 and scored_duration_s(layout.workload) is not None
        return SimulationRun(layout, timed=is_routed or self.system.scheduler.clients is not None)

    @property
    def hits(self) -> int:
        """A read from a complete store is a miss of every cache."""
        return self.run.hits - self.run.tier_hits[-1] * self.run.layout.has_backing_store

    def gain(self, change: Change) -> int:
        """In hits. Only the count is kept, since a replay is large."""
        key = repr(change.options), change.rewrite
        if key not in self._gains:
            self._gains[key] = self.changed(change).hits - self.hits
        return self._gains[key]

    @property
    def hit_ratio(self) -> float | None:
        return ratio(self.hits, self.run.total)

    @property
    def row_hits(self) -> Array:
        """The same by scored row."""
        run = self.run
        caches = run.layout.tiers[: len(run.layout.tiers) - run.layout.has_backing_store]
        if (accesses := run.outcome.accesses) is None:
            return np.asarray(run.request_tokens[:, : len(caches)].sum(axis=(1, 2), dtype=np.int64))
        return np.asarray(accesses.outcomes[run.scored_rows]["source"] < (caches[-1].parts.stop if caches else 0))

    @property
    def seen_before(self) -> Array:
        """By scored row, what an unbounded cache hits."""
        seen = self.simulator.runner.reuse().seen_before[self.simulator.workload.scored_rows]
        return np.asarray(seen * ~self.run.is_refused if self.run.outcome.prompts is not None else seen)

    @property
    def simulate_args(self) -> list[str]:
        return [*self.options.to_arguments(), *["--untimed"] * (not self.run.is_timed)]

    def prefill_saved_s(self, before: Array, after: Array) -> float:
        """By more cached tokens in each scored request."""
        layout, inputs = self.run.layout, self.run.served.input_tokens
        before_s, after_s = (prefill_node_s(layout, np.minimum(cached, inputs), inputs) for cached in (before, after))
        return before_s - after_s

    def saved_s(self, other: "Variant") -> float:
        """The node time that `other` saves."""
        saved_s = Ledger(self.run).work.waiting_s - Ledger(other.run).work.waiting_s
        if self.run.outcome.prompts is not None:
            saved_s += self.prefill_saved_s(self.run.cached_tokens, other.run.cached_tokens)
        return saved_s


def prompts_of(variant: Variant) -> PrefixWorkload:
    workload = variant.simulator.workload
    assert isinstance(workload, PrefixWorkload)
    return workload

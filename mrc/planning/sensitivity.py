"""How far a plan holds: at the margin, at other prices and traffic, through faults, and when resampled."""

from dataclasses import replace
from typing import Any

import numpy as np
from msgspec.structs import replace as replace_struct

from mrc.catalog.system import System
from mrc.catalog.systems import with_level
from mrc.fleet.layout import without_absent_classes
from mrc.fleet.simulation import SimulationRun
from mrc.planning.judge import Verdict, judge
from mrc.planning.savings import Pick, pick
from mrc.planning.search import Search
from mrc.planning.space import NONE, PARTS, Candidate
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.bill import Bill, NodeTime, per_month
from mrc.pricing.node import GB
from mrc.replay.runner import Runner
from mrc.results import Row, ratio
from mrc.trace import transform
from mrc.trace.rollout import roll_out
from mrc.units import format_bytes, format_duration
from mrc.warnings import ResultWarning

_TIB = 2**40
_GROWTHS, _RESAMPLES, _PRICE_SWING = (2, 10), 8, 0.3
#: A grown trace is replayed only up to this many blocks, and at so many fleet sizes.
_MOST_GROWN_BLOCKS, _GROWTH_TRIES = 20_000_000, 4
_AFTER_ROLLOUT_S = 300
_UNSHIPPED_POLICY = "hazard"


class SensitivityChecks:
    def __init__(self, search: Search, best: Pick, target_s: float) -> None:
        assert isinstance(search.runner.workload, PrefixWorkload)
        self._search, self._given, self._workload = search, search.given, search.runner.workload
        self._best, self._target_s = best, target_s
        self._layout = search.layout(best.space, best.candidate)
        self._system = self._layout.system

    def _simulate(self, system: System, runner: Runner | None = None) -> SimulationRun:
        runner = runner or self._search.runner
        self._search.on_replay()
        return SimulationRun(runner, self._given.lay_out(system, runner), timed=True)

    def _row(self, case: str, verdict: Verdict) -> Row:
        figures = {field: verdict.figures[field] for field in ("nodes", "hit_ratio", "usd_per_mtok", "overloaded")}
        return {"case": case, "ttft_p99_s": verdict.p99_s, "meets_target": verdict.meets(self._target_s)} | figures

    def next_tib(self) -> list[Row]:
        """One more TiB in each instance of a tier. Its worth is the GPU time that it saves, if that could be sold."""
        before, rows, node = self._best.verdict.figures, [], self._layout.node
        held = {placed.level.name: placed for placed in self._layout.placed}
        for name in dict.fromkeys(
            [*PARTS, *(name for name, placed in held.items() if placed.capacity and not placed.tier.is_in_gpu)]
        ):
            if name in held and held[name].capacity is None:
                continue
            size = f"{round(held[name].rented_bytes or 0) + _TIB if name in held else _TIB}B"
            settings: dict[str, Any] = {} if name in held else {"write": "write-through"}
            system = with_level(self._system, self._given.catalog, name, size, **settings)
            if system.levels[-1].name == name and any(level.backing for level in system.levels):
                continue
            run = self._simulate(system)
            after, placed = (
                judge(run).figures,
                next(placed for placed in run.layout.placed if placed.level.name == name),
            )
            saved = Bill(node, NodeTime(before["work_node_s"] - after["work_node_s"]), ownership=None)
            saved_usd, wear_usd = (
                (per_month(usd, self._search.bounds.duration_s) or 0.0) / placed.instances
                for usd in (saved.usd, after["cost_parts"]["wear"] - before["cost_parts"]["wear"])
            )
            price = placed.tier.usd_per_gb_month
            # Wear is further drives, so it goes with the price.
            paid_gb = _TIB / GB + max(0.0, ratio(wear_usd, price) or 0)
            rows.append(
                {
                    "tier": name,
                    "hit_ratio_gain": after["hit_ratio"] - before["hit_ratio"],
                    "ttft_p99_s": after["ttft_p99_s"],
                    "worth_usd_per_month": saved_usd,
                    "wear_usd_per_month": wear_usd,
                    "break_even_usd_per_gb_month": max(0.0, saved_usd) / paid_gb,
                    "usd_per_gb_month": self._best.space.prices.get(name, price),
                }
            )
        return rows

    def prices(self) -> list[Row]:
        rows = []
        for position, part in enumerate(("GPUs", "storage")):
            for factor in (1 - _PRICE_SWING, 1 + _PRICE_SWING):
                factors = (factor, 1.0) if position == 0 else (1.0, factor)
                best_usd = self._best.verdict.usd(*factors)
                other = pick(self._search, self._best.space, self._target_s, factors) or self._best
                other = other if other.verdict.usd(*factors) < best_usd else self._best
                rows.append(
                    {
                        "case": f"{part} {_PRICE_SWING:.0%} {'cheaper' if factor < 1 else 'dearer'}",
                        "usd_per_mtok": self._best.verdict.figures["usd_per_mtok"]
                        * best_usd
                        / self._best.verdict.usd(),
                        "regret": best_usd / other.verdict.usd(*factors) - 1,
                        "best_then": other.verdict.figures,
                    }
                )
        return rows

    def growth(self, rival: Pick | None) -> list[Row]:
        """Conversations are copied. Shared tiers grow with them, and so do the nodes until the target is met."""
        rows, conversations = [], self._workload.lineage.conversations
        designs = {"plan": self._system}
        if rival and rival.verdict is not self._best.verdict:
            designs["HBM only, KV router"] = self._search.layout(rival.space, rival.candidate).system
        for factor in _GROWTHS:
            if self._workload.steps.stored_blocks.sum() * factor <= _MOST_GROWN_BLOCKS:
                runner = self._given.derive(
                    transform.scale(self._workload.trace, conversations, factor, self._given.seed)
                )
                rows += [
                    self._row(f"{factor} times the traffic: {name}", self._grown(system, factor, runner))
                    for name, system in designs.items()
                ]
        return rows

    def _grown(self, system: System, factor: int, runner: Runner) -> Verdict:
        for placed in self._given.lay_out(system, self._search.runner).placed:
            if placed.tier.scope == "fleet" and placed.capacity:
                system = with_level(system, self._given.catalog, placed.level.name, placed.capacity.amount * factor)
        system = system if (system.nodes or 1) > 1 else system.changed(router="kv-aware")
        failing, meeting, nodes, found = 0, 0, (system.nodes or 1) * factor, []
        for _ in range(_GROWTH_TRIES):
            found.append(judge(self._simulate(system.changed(nodes=nodes), runner)))
            failing, meeting = (failing, nodes) if found[-1].meets(self._target_s) else (nodes, meeting)
            if meeting == failing + 1:
                break
            nodes = (
                max((failing + meeting) // 2, int(0.8 * meeting), 1) if meeting else max(nodes + 1, round(1.2 * nodes))
            )
        return min((verdict for verdict in found if verdict.meets(self._target_s)), key=Verdict.usd, default=found[0])

    def faults(self) -> list[Row]:
        nodes, rows = self._layout.design.nodes, []
        if nodes > 1 and self._layout.placement is None:
            rows.append(self._row("One node lost", judge(self._simulate(self._system.changed(nodes=nodes - 1)))))
        elif nodes == 1:
            rows.append({"case": "One node lost", "nodes": 0, "ttft_p99_s": None, "meets_target": False})
        if not self._workload.trace.has("time_s") or self._layout.placement is not None:
            return rows
        time_s = self._workload.trace.numbers("time_s", np.float64)
        at_s = float(np.median(time_s[self._workload.first_scored :]))
        for case, copies in (("No rollout", None), ("Prompt rollout", 0), ("Prompt rollout, warmed", nodes)):
            trace = self._workload.trace
            trace = trace if copies is None else roll_out(trace, self._workload.lineage.conversations, at_s, copies)
            run = self._simulate(self._system, self._given.derive(trace))
            after_s = trace.numbers("time_s", np.float64)[run.scored] - at_s
            chosen = (after_s >= 0) & (after_s < _AFTER_ROLLOUT_S)
            tokens, p99_s = run.request_tokens[chosen].sum(axis=(0, 2), dtype=np.int64), run.latency_s(99, chosen)
            rows.append(
                {"case": f"{case}: the next {format_duration(_AFTER_ROLLOUT_S)}", "nodes": nodes, "ttft_p99_s": p99_s}
                | {
                    "hit_ratio": ratio(int(tokens[:-1].sum()), int(tokens.sum())),
                    "meets_target": (p99_s or 0) <= self._target_s,
                }
            )
        return rows

    def resampled(self) -> Row | None:
        """Conversations drawn with replacement."""
        if self._layout.placement is not None:
            return None
        conversations, random = self._workload.lineage.conversations, np.random.default_rng(self._given.seed)
        count, verdicts = int(conversations.max()) + 1, []
        for _ in range(_RESAMPLES):
            copies = np.bincount(random.integers(count, size=count), minlength=count)
            trace = transform.copy_conversations(self._workload.trace, conversations, copies, random)
            warmup = f"{100 * self._workload.first_scored // len(self._workload.trace)}%"
            system = without_absent_classes(self._system, trace)
            verdicts.append(judge(self._simulate(system, self._given.derive(trace, warmup=warmup))))
        values = {"ttft_p99_s": [verdict.p99_s for verdict in verdicts]}
        values |= {
            field: [verdict.figures[field] or 0 for verdict in verdicts] for field in ("usd_per_mtok", "hit_ratio")
        }
        counts = {"samples": _RESAMPLES, "meeting_target": sum(verdict.meets(self._target_s) for verdict in verdicts)}
        return counts | {field: {"low": min(samples), "high": max(samples)} for field, samples in values.items()}

    def opportunity(self) -> Row:
        """The plan's hardware under a policy that no engine ships, with as few nodes as then meet the target."""
        levels = tuple(replace_struct(level, policy=None) for level in self._system.levels)
        system = self._system.changed(policy=_UNSHIPPED_POLICY, levels=levels)
        verdict = judge(self._simulate(system))
        while (
            (nodes := verdict.figures["nodes"]) > 1
            and self._layout.placement is None
            and self._best.space.nodes is None
        ):
            fewer = judge(self._simulate(system.changed(nodes=min(nodes - 1, round(0.97 * nodes)))))
            if not fewer.meets(self._target_s):
                break
            verdict = fewer
        saved_usd = self._best.verdict.figures["usd_per_month"] - verdict.figures["usd_per_month"]
        return self._row(_UNSHIPPED_POLICY, verdict) | {"policy": _UNSHIPPED_POLICY, "saving_usd_per_month": saved_usd}

    def other_gpus(self) -> list[Row]:
        """The cheapest fleet on each other GPU, with the plan's storage or none, under its settings."""
        space, best, rows = self._best.space, self._best.candidate, []
        sizes = {name: tuple(dict.fromkeys((NONE, size))) for name, size in best.sizes}
        settings = {name: values[:1] for name, values in space.settings.items()}
        for gpu in self._given.catalog.gpus:
            other = replace(space, gpus=(gpu,), sizes=sizes, settings=settings, nodes=None)
            if (
                gpu != self._layout.node.gpu.name
                and self._search.fits(other, gpu)
                and (found := pick(self._search, other, self._target_s))
            ):
                rows.append(self._row(gpu, found.verdict) | {"gpu": gpu, "plan": found.verdict.figures})
        return rows

    def length_warning(self) -> list[str]:
        """A tier is worth its rent only through reuses that come later than the tiers above can hold out."""
        whole_bytes = self._search.bounds.working_set_blocks * self._layout.design.block_bytes
        space, bare = self._best.space, Candidate(self._layout.design.nodes, self._best.candidate.gpu)

        def room_bytes(name: str, size: str) -> float:
            layout = self._search.layout(space, bare._replace(sizes=((name, size),)))
            return sum(tier.total_bytes for tier in layout.placed)

        rooms = {name: max(room_bytes(name, size) for size in sizes[:2]) for name, sizes in space.sizes.items()}
        large = (name for name, room in rooms.items() if whole_bytes < 4 * room)
        if not (slow := [name for name in large if self._given.catalog.tier(name).path != "next-tier"]):
            return []
        text = (
            f"The trace is too short to value {' or '.join(slow)}: in {format_duration(self._search.bounds.duration_s)}"
            f" it makes {format_bytes(whole_bytes)}, which fills the smallest such tier less than four times. Reuse "
            "that is slower than the trace is not seen, so slow tiers are undervalued."
        )
        return [ResultWarning("too-short-for-slow-tiers", text)]

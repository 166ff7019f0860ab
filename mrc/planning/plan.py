"""`mrc plan`."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from mrc.analysis import summary
from mrc.analysis.caveats import length_warnings
from mrc.analysis.over_time import Windows
from mrc.curves.lifetimes import ttl_keeping_s
from mrc.errors import MrcError, unknown_name
from mrc.fleet import layout as layouts
from mrc.fleet.latency import check_budgets
from mrc.fleet.setup import FleetSetup
from mrc.ingest.footprint import load_if_it_fits
from mrc.options.commands import PlanOptions
from mrc.options.serving import FleetOptions
from mrc.planning import frontier, savings
from mrc.planning.engines import settings_for
from mrc.planning.savings import Pick
from mrc.planning.search import Search
from mrc.planning.sensitivity import SensitivityChecks
from mrc.planning.space import Candidate, Space, choose_space
from mrc.policies.workload import PrefixWorkload
from mrc.replay.runner import Runner
from mrc.replay.scoring import scored_duration_s
from mrc.results import Result, Row, ratio
from mrc.trace import PrefixTrace, Trace
from mrc.units import as_list, format_duration, split_quantity
from mrc.version import __version__
from mrc.warnings import ResultWarning

#: Without --block-size, blocks are made larger until one replay has no more than this many, or until what
#: each prompt loses at its end, half a block, is this share of the misses that no cache saves.
_MOST_BLOCKS, _MOST_ADDED_MISSES = 1_000_000, 0.1


class Plan(NamedTuple):
    result: Result
    search: Search
    best: Pick
    baseline: Pick


def plan_fleet(options: PlanOptions) -> Plan:
    given, vary = FleetSetup(options.part(FleetOptions).changed(system=options.current)), options.vary
    bought = _prices(options.purchase, given, "--purchase")
    prices = {name: savings.rent_of(name, usd) for name, usd in bought.items()}
    prices |= _prices(options.price, given, "--price")
    given = given.changed(gpu_price=prices.pop("gpu")) if "gpu" in prices else given
    space = choose_space(given.system, given.catalog, options, prices)
    if len(space.gpus) > 1 and (given.system.gpu_price or given.system.ownership):
        raise MrcError("one GPU price cannot stand for several GPUs. Give each its own in a --catalog file.")

    given, runner, warnings = _prepare(given, load_if_it_fits(options.trace, given.read))
    search, replays = Search(given, runner, exhaustive=options.exhaustive), count(1)
    if progress := options.progress:
        search.on_replay = lambda: progress(next(replays), None)
    if not options.ttl and (vary is None or "ttl" in vary):
        space = replace(
            space, settings=space.settings | {"ttl": ("none", f"{ttl_keeping_s(runner.reuse().reuses(), 0.99)}s")}
        )
    planner = _Planner(
        search,
        space,
        options.ttft_p99_s,
        has_current=options.current is not None,
        keeps_nodes=vary is not None and not options.nodes and "nodes" not in vary,
    )
    document = planner.run(bought, trust=options.trust)
    document["warnings"][:0] = warnings
    return Plan(Result(**document), search, planner.best, planner.baseline)


def _prices(texts: Iterable[str], given: FleetSetup, flag: str) -> dict[str, float]:
    """A pool is made of DRAM, so it takes DRAM's price unless it has its own."""
    prices = {}
    for name, _, text in (str(item).partition("=") for flag in texts for item in as_list(flag)):
        amount, unit = split_quantity(str(text).removeprefix("$")) or (0, "")
        if name not in ("gpu", *given.catalog.tiers):
            raise unknown_name(f"part in {flag}:", name, ["gpu", *given.catalog.tiers])
        if unit or not amount:
            raise MrcError(f"{flag} {name}={text} is not a price above zero. Write such as {flag} dram=2.5.")
        prices[name] = float(amount)
    return ({"pool": prices["dram"]} if "dram" in prices else {}) | prices


def _prepare(given: FleetSetup, trace: Trace) -> tuple[FleetSetup, Runner, list[ResultWarning]]:
    if not isinstance(trace, PrefixTrace):
        raise MrcError(f"a plan needs requests, and {trace.origin} is an object trace. `mrc analyze` sizes its cache.")
    runner, warnings = given.prepare(trace)
    assert isinstance(runner.workload, PrefixWorkload)
    if not scored_duration_s(runner.workload):
        raise MrcError(f"a plan needs to know how fast requests come, and {trace.origin} does not say. Give --rate.")
    blocks = runner.workload.steps
    if not blocks.input_tokens[runner.workload.first_scored :].any():
        raise MrcError(f"{trace.origin} has no input tokens to plan for.")
    largest_tokens = 2 * _MOST_ADDED_MISSES * (blocks.input_tokens - runner.reuse().seen_before).mean()
    excess = min(blocks.stored_blocks.sum() / _MOST_BLOCKS, largest_tokens / blocks.block_tokens)
    if given.rules.block_size is None and excess >= 2:
        given = given.changed(block_size=blocks.block_tokens * 2 ** int(math.log2(excess)))
        runner, warnings = given.prepare(trace)
        text = (
            f"To search quickly, blocks are {given.rules.block_size:,} tokens here. Smaller ones hit a little more; "
            "give --block-size to choose."
        )
        warnings.append(ResultWarning("larger-blocks", text))
    windows = Windows(runner.workload, blocks.input_tokens)
    warnings += length_warnings(
        len(blocks) - runner.workload.first_scored, windows.with_unbounded(runner.reuse().seen_before)
    )
    if summary.shows_no_sharing(runner.workload):
        text = "The log shows no sharing, so the plan counts on no hits. `mrc synth --like` can model some."
        warnings.append(ResultWarning("lengths-only", text))
    return given, runner, warnings


class _Planner:
    def __init__(
        self, search: Search, space: Space, target_s: float | None, *, has_current: bool, keeps_nodes: bool
    ) -> None:
        self._search, self._asked_s = search, target_s
        first = search.layout(
            space, Candidate(space.base.nodes or 1, search.usable_gpus(space)[0], space.storages()[0])
        )
        check_budgets(first, timed=True, other_tiers=tuple(search.given.catalog.tiers))
        reference = (
            Space(space.base, None, prices=space.prices) if has_current else savings.hbm_only(space, "round-robin")
        )
        reference = replace(reference, gpus=reference.gpus if has_current else tuple(search.usable_gpus(space)[:1]))
        if keeps_nodes and space.nodes is None:
            found = savings.pick(search, reference, target_s or math.inf) or savings.nearest(search, reference)
            space = replace(space, nodes=(found.candidate.nodes,))
        self._points = frontier.survey(search, space)
        sound = frontier.undominated(self._points)
        self._target_s = target_s or (frontier.knee(sound)[1].p99_s if sound else math.inf)
        picks = [savings.pick(search, space, self._target_s), *(Pick(space, *point) for point in sound)]
        meeting = [found for found in picks if found and found.verdict.meets(self._target_s)]
        self.best = (
            min(meeting, key=lambda found: found.verdict.usd())
            if meeting
            else Pick(space, *frontier.quickest(self._points))
        )
        if has_current and space.base.nodes:
            as_is = Candidate(space.base.nodes)
            self.baseline = Pick(reference, as_is, search.verdict(reference, as_is))
        else:
            self.baseline = savings.pick(search, reference, self._target_s) or savings.nearest(search, reference)

    def _describe(self, found: Pick) -> Row:
        extras = {"meets_target": found.verdict.meets(self._target_s), "broken": found.verdict.broken}
        return (
            found.verdict.figures | extras | {"simulate_args": list(self._search.flags(found.space, found.candidate))}
        )

    def run(self, purchase: dict[str, float], *, trust: bool) -> dict[str, Any]:
        search, best, baseline, target_s = self._search, self.best, self.baseline, self._target_s
        layout, is_met = search.layout(best.space, best.candidate), best.verdict.meets(target_s)
        kv_space = replace(savings.hbm_only(best.space, "kv-aware"), gpus=(baseline.candidate.gpu,))
        rival = savings.pick(search, kv_space, target_s) if search.fits(kv_space, baseline.candidate.gpu) else None
        saving = None
        if is_met:
            monthly = [own.verdict.figures["usd_per_month"] for own in (rival or best, best)]
            saving = savings.split_saving(search, baseline, best, target_s) | savings.pay_back(
                baseline.verdict, best.verdict, purchase
            )
            saving["share_over_hbm_kv_router"] = rival and ratio(monthly[0] - monthly[1], monthly[0])
        checks, points = (
            SensitivityChecks(search, best, target_s),
            frontier.undominated([*self._points, *self._around_best()]),
        )
        document: dict[str, Any] = {
            "trace": summary.describe_trace(search.runner.workload, layout.scale),
            "rules": search.given.rules.describe(search.runner.workload),
            "assumptions": layouts.describe(layout) | {"seed": search.given.seed, "mrc_version": __version__},
            "warnings": [*layout.warnings, *checks.length_warning()],
            "target": {"ttft_p99_s": None if target_s == math.inf else target_s, "is_knee": self._asked_s is None},
            "meets_target": is_met,
            "binds": None if is_met else self._what_binds(),
            "best": self._describe(best),
            "baseline": self._describe(baseline),
            "hbm_kv_router": rival and self._describe(rival),
            "frontier": [self._describe(Pick(best.space, *point)) for point in points],
            "saving": saving,
            "settings": settings_for(layout),
            "search": {"replays": search.replays, "sizes": best.space.sizes, "settings": best.space.settings},
        }
        document |= {
            "next_tib": [],
            "stress": [],
            "prices": [],
            "other_gpus": [],
            "resampled": None,
            "opportunity": None,
        }
        if trust and is_met:
            document |= {
                "next_tib": checks.next_tib(),
                "stress": [*checks.growth(rival), *checks.faults()],
                "prices": checks.prices(),
            }
            document |= {"resampled": checks.resampled(), "opportunity": checks.opportunity()}
            is_open = (
                len(best.space.gpus) == 1
                and best.space.nodes is None
                and not (layout.system.gpu_price or layout.system.ownership)
            )
            document["other_gpus"] = checks.other_gpus() if is_open else []
        if search.was_cut_short:
            document["warnings"].append(
                f"The search was cut short after {search.replays:,} replays, so a cheaper fleet may exist. Plan on the "
                "busiest hour (mrc convert --start, --end), or narrow the choice with --nodes, --tier or --router."
            )
        if not baseline.verdict.meets(target_s):
            document["warnings"].append("The baseline does not meet the target, so the two are not alike in service.")
        return document

    def _around_best(self) -> list[frontier.Point]:
        """The plan, and the same on a few more nodes."""
        space, candidate, _ = self.best
        counts = [nodes for nodes in self._search.node_counts(space, candidate.gpu) if nodes > candidate.nodes]
        near = [candidate, *(candidate._replace(nodes=nodes) for nodes in counts[:2] if candidate.nodes > 1)]
        return [(own, self._search.verdict(space, own)) for own in near]

    def _what_binds(self) -> Row:
        search, best, target_s = self._search, self.best, self._target_s
        own_s = search.bounds.own_prefill_s(search.layout(best.space, best.candidate))
        if (floor_s := float(np.percentile(own_s, 99))) > target_s:
            cold_tokens = (search.bounds.inputs - search.bounds.ceiling)[np.argmin(np.abs(own_s - floor_s))]
            message = (
                f"Long cold prompts: {np.count_nonzero(own_s > target_s):,} requests take over "
                f"{format_duration(target_s)} alone on an idle node with an unbounded cache. The one at p99 has "
                f"{cold_tokens:,} new tokens and takes {format_duration(floor_s)}. Neither nodes nor cache can help; "
                "faster GPUs, more of them per node, or a looser target can."
            )
            return {"kind": "cold-prompt", "message": message, "floor_ttft_p99_s": floor_s}
        if best.verdict.broken:
            kind, message = (
                "budget",
                f"Every fleet tried breaks a limit; the nearest breaks {' and '.join(best.verdict.broken)}.",
            )
        elif best.verdict.is_overloaded:
            kind, message = "load", "The nodes allowed cannot keep up with the work. Let their number vary."
        else:
            kind, message = (
                "queueing",
                "Requests wait behind others or miss the cache in every fleet tried, the largest too.",
            )
        return {"kind": kind, "message": message, "floor_ttft_p99_s": floor_s}

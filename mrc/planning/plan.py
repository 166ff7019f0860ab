"""`mrc plan`."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from mrc.analysis import summary
from mrc.analysis.caveats import length_warnings
from mrc.analysis.over_time import Windows
from mrc.analysis.simulation.describe import assumptions_of, rules_of
from mrc.curves.lifetimes import ttl_keeping_s
from mrc.errors import MrcError, unknown_name
from mrc.fleet.caveats import expected_error
from mrc.fleet.latency import check_budgets
from mrc.fleet.setup import FleetSetup, Simulator
from mrc.ingest.footprint import load_if_it_fits
from mrc.options.commands import PlanOptions
from mrc.options.serving import DEFAULT_GPU, FleetOptions
from mrc.planning import frontier, savings
from mrc.planning.engines import settings_for
from mrc.planning.evaluation import Plan
from mrc.planning.result import Bottleneck, PlannedFleet, PlanResult
from mrc.planning.search import Search
from mrc.planning.sensitivity import SensitivityChecks
from mrc.planning.space import Candidate, Space, choose_space, varied_dimensions
from mrc.policies.workload import PrefixWorkload
from mrc.progress import task
from mrc.replay.scoring import scored_duration_s
from mrc.results import ratio
from mrc.trace import PrefixTrace, Trace
from mrc.units import as_list, format_duration, split_quantity
from mrc.warnings import ResultWarning

#: Without --block-size, blocks are made larger until one replay has no more than this many, or until what
#: each prompt loses at its end, half a block, is this share of the misses that no cache saves.
_MOST_BLOCKS, _MOST_ADDED_MISSES = 1_000_000, 0.1
_HIGHEST_PRICE_USD = 1e9


def plan_fleet(options: PlanOptions) -> tuple[PlanResult, "Planner"]:
    setup = FleetSetup(options.part(FleetOptions).changed(system=options.current))
    bought = _prices(options.purchase, setup, "--purchase")
    prices = {name: savings.rent_of(name, usd) for name, usd in bought.items()}
    prices |= _prices(options.price, setup, "--price")
    setup = FleetSetup(setup.options.changed(gpu_price=prices.pop("gpu"))) if "gpu" in prices else setup
    space = choose_space(setup, options, prices)
    if len(space.gpus) > 1 and (setup.system.gpu_price or setup.system.ownership):
        raise MrcError("one GPU price cannot stand for several GPUs. Give each its own in a --catalog file.")
    if setup.system.kv_tokens and _changes_gpu(space, options):
        raise MrcError("kv_tokens holds for the GPU that logged it. Leave it out to plan for other GPUs.")
    check_budgets(setup.system, timed=True, other_tiers=setup.catalog.tiers)

    simulator, replays = _prepare(setup, load_if_it_fits(options.trace, setup.read)), count(1)
    if not options.ttl and "ttl" in varied_dimensions(options):
        ttl_s = ttl_keeping_s(simulator.runner.reuse().reuses(), 0.99)
        space = replace(space, settings=space.settings | {"ttl": ("none", f"{ttl_s}s")})
    with task("Replaying fleets") as advance:
        progress = options.progress or advance
        search = Search(simulator, lambda: progress(next(replays), None), exhaustive=options.exhaustive)
        if not len(search.bounds.input_tokens):
            raise MrcError("--max-context refuses every request, which leaves nothing to plan for.")
        planner = Planner(search, space, options)
        return planner.describe(bought), planner


def _changes_gpu(space: Space, options: PlanOptions) -> bool:
    """Without a current system, the one GPU that is named is the one that logged."""
    own = (space.base.gpu or DEFAULT_GPU).lower()
    return len(space.gpus) > 1 or (options.current is not None and space.gpus[0] not in (None, own))


def _prices(flags: Iterable[str], setup: FleetSetup, option: str) -> dict[str, float]:
    """A pool is made of DRAM, so it takes DRAM's price unless it has its own."""
    prices = {}
    for name, _, text in (str(item).partition("=") for flag in flags for item in as_list(flag)):
        amount, unit = split_quantity(text.removeprefix("$")) or (0, "")
        if name not in ("gpu", *setup.catalog.tiers):
            raise unknown_name(f"part in {option}:", name, ["gpu", *setup.catalog.tiers])
        if unit or not 0 < amount <= _HIGHEST_PRICE_USD:
            raise MrcError(f"{option} {name}={text} is not a price above zero and up to 1e9, as in {option} dram=2.5.")
        prices[name] = float(amount)
    return ({"pool": prices["dram"]} if "dram" in prices else {}) | prices


def _prepare(setup: FleetSetup, trace: Trace) -> Simulator:
    if not isinstance(trace, PrefixTrace):
        raise MrcError(f"a plan needs requests, and {trace.origin} is an object trace. `mrc analyze` sizes its cache.")
    simulator = setup.prepare(trace)
    assert isinstance(simulator.workload, PrefixWorkload)
    blocks = simulator.workload.steps
    if not (scored_duration_s(simulator.workload) or setup.system.scheduler.clients):
        raise MrcError(f"a plan needs to know how fast requests come, and {trace.origin} does not say. Give --rate.")
    if not blocks.input_tokens[simulator.workload.scored_steps].any():
        raise MrcError(f"{trace.origin} has no input tokens to plan for.")
    largest_tokens = 2 * _MOST_ADDED_MISSES * (blocks.input_tokens - simulator.runner.reuse().seen_before).mean()
    excess = min(blocks.stored_blocks.sum() / _MOST_BLOCKS, largest_tokens / blocks.block_tokens)
    if setup.rules.block_size is None and excess >= 2:
        block_tokens = blocks.block_tokens * 2 ** int(math.log2(excess))
        simulator = FleetSetup(setup.options.changed(block_size=block_tokens)).prepare(trace)
        text = (
            f"To search quickly, blocks are {block_tokens:,} tokens here. Smaller ones hit a little more; "
            "give --block-size to choose."
        )
        simulator.warnings.append(ResultWarning("larger-blocks", text))
    return simulator


class Planner:
    def __init__(self, search: Search, space: Space, options: PlanOptions) -> None:
        self.search, self._options = search, options
        if options.current is None:
            reference = space.hbm_only("round-robin", search.usable_gpus(space)[0])
        else:
            reference = Space(space.base, None, prices=space.prices)
        if space.nodes is None and "nodes" not in varied_dimensions(options):
            found = frontier.cheapest_or_quickest(search, reference, options.ttft_p99_s or math.inf)
            space = replace(space, nodes=(found.candidate.nodes,))
        self._space, self._surveyed = space, frontier.survey(search, space)
        sound = frontier.undominated(self._surveyed)
        # The survey is coarse, and the knee may lie between its fleets.
        knee = None
        while sound and not options.ttft_p99_s and knee is not frontier.knee(sound):
            knee = frontier.knee(sound)
            self._surveyed += self._around(knee)
            sound = frontier.undominated(self._surveyed)
        self._target_s = target_s = options.ttft_p99_s or (knee.p99_s if knee else math.inf)
        meeting = [plan for plan in (search.cheapest(space, target_s), *sound) if plan and plan.meets(target_s)]
        self.best = min(meeting, key=Plan.usd) if meeting else frontier.quickest(self._surveyed)
        if options.current is not None and space.base.nodes:
            self.baseline = search.plan(Candidate(reference, space.base.nodes))
        else:
            self.baseline = frontier.cheapest_or_quickest(search, reference, target_s)

    def describe(self, purchase: dict[str, float]) -> PlanResult:
        search, best, baseline, target_s = self.search, self.best, self.baseline, self._target_s
        layout, is_met, saving = search.layout(best.candidate), best.meets(target_s), None
        kv_space = self._space.hbm_only("kv-aware", baseline.candidate.gpu)
        rival = search.cheapest(kv_space, target_s) if search.fits(kv_space, baseline.candidate.gpu) else None
        if is_met:
            saving = savings.split_saving(search, baseline, best, target_s) | savings.pay_back(baseline, best, purchase)
            rival_usd = rival.usd_per_month if rival else 0.0
            saving["share_over_hbm_kv_router"] = ratio(rival_usd - best.usd_per_month, rival_usd)
        checks, is_checked = SensitivityChecks(search, best, target_s), self._options.trust and is_met
        return PlanResult(
            trace=summary.describe_trace(layout.workload, layout.scale),
            rules=rules_of(search.simulator, layout, timed=True),
            assumptions=assumptions_of(layout),
            target={"ttft_p99_s": None if target_s == math.inf else target_s, "is_knee": not self._options.ttft_p99_s},
            meets_target=is_met,
            binds=None if is_met else self._bottleneck(),
            best=self._row(best),
            baseline=self._row(baseline),
            hbm_kv_router=self._row(rival) if rival else None,
            frontier=[self._row(plan) for plan in frontier.undominated([*self._surveyed, *self._around(best)])],
            saving=saving,
            settings=settings_for(layout),
            search={"replays": search.replays, "sizes": self._space.sizes, "settings": self._space.settings},
            expected_error=expected_error(layout),
            next_tib=checks.next_tib() if is_checked else [],
            stress=checks.growth(rival) + checks.faults() if is_checked else [],
            prices=checks.prices() if is_checked else [],
            resampled=checks.resampled() if is_checked else None,
            opportunity=checks.opportunity() if is_checked else None,
            other_gpus=checks.other_gpus() if is_checked else [],
            # Last, since the checks too may cut the search short.
            warnings=[
                *self._trace_warnings(),
                *layout.warnings,
                *best.warnings,
                *checks.length_warning(),
                *self._search_warnings(),
            ],
        )

    def _row(self, plan: Plan) -> PlannedFleet:
        is_met, arguments = plan.meets(self._target_s), list(self.search.arguments(plan.candidate))
        return {**plan.figures, "meets_target": is_met, "broken": plan.broken, "simulate_args": arguments}

    def _around(self, plan: Plan) -> list[Plan]:
        """The plan, and the same on a few more nodes."""
        fleet = plan.candidate
        larger = [nodes for nodes in self.search.node_counts(self._space, fleet.gpu) if nodes > fleet.nodes > 1]
        return [plan, *(self.search.plan(fleet._replace(nodes=nodes)) for nodes in larger[:2])]

    def _trace_warnings(self) -> Iterator[ResultWarning]:
        simulator, workload = self.search.simulator, self.search.bounds.workload
        yield from simulator.warnings
        windows = Windows(workload, workload.steps.input_tokens).with_unbounded(simulator.runner.reuse().seen_before)
        yield from length_warnings(len(workload.steps) - workload.first_scored, windows)
        if summary.shows_no_sharing(workload):
            text = "The log shows no sharing, so the plan counts on no hits. `mrc synth --like` can model some."
            yield ResultWarning("lengths-only", text)

    def _search_warnings(self) -> Iterator[ResultWarning]:
        if self._options.system is not None:
            yield ResultWarning("system-ignored", "A plan ignores `system`. To start from yours, give it as `current`.")
        if self.search.was_cut_short:
            text = (
                f"The search was cut short after {self.search.replays:,} replays, so a cheaper fleet may exist. Plan "
                "on the busiest hour (mrc convert --start, --end), or narrow the choice with --nodes, --tier or "
                "--router."
            )
            yield ResultWarning("search-cut-short", text)
        if not self.baseline.meets(self._target_s):
            text = "The baseline does not meet the target, so the two are not alike in service."
            yield ResultWarning("baseline-misses-target", text)

    def _bottleneck(self) -> Bottleneck:
        bounds, best, target_s = self.search.bounds, self.best, self._target_s
        idle_s = bounds.idle_ttft_s(self.search.layout(best.candidate))
        if (floor_s := float(np.percentile(idle_s, 99))) > target_s:
            kind, cold_tokens = "cold-prompt", bounds.cold_tokens[np.argmin(np.abs(idle_s - floor_s))]
            message = (
                f"Long cold prompts: {np.count_nonzero(idle_s > target_s):,} requests take over "
                f"{format_duration(target_s)} alone on an idle node with an unbounded cache. The one at p99 has "
                f"{cold_tokens:,} new tokens and takes {format_duration(floor_s)}. Neither nodes nor cache can help; "
                "faster GPUs, more of them per node, or a looser target can."
            )
        elif best.broken:
            kind = "budget"
            message = f"Every fleet tried breaks a limit; the nearest breaks {' and '.join(best.broken)}."
        elif best.is_overloaded:
            kind, message = "load", "The nodes allowed cannot keep up with the work. Let their number vary."
        else:
            kind = "queueing"
            message = "Requests wait behind others or miss the cache in every fleet tried, the largest too."
        return {"kind": kind, "message": message, "floor_ttft_p99_s": floor_s}

"""From a plan's options to the trace, the fleets and the limits that its search works with."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from mrc.curves.lifetimes import ttl_keeping_s
from mrc.errors import MrcError, unknown_name
from mrc.fleet.latency import check_budgets
from mrc.fleet.setup import FleetSetup, Simulator
from mrc.options.commands import PlanOptions
from mrc.options.serving import DEFAULT_GPU, FleetOptions
from mrc.planning import savings
from mrc.planning.search import Search
from mrc.planning.serving import servings_on
from mrc.planning.space import Space, choose_gpus, choose_space, varied_dimensions
from mrc.policies.workload import PrefixWorkload
from mrc.replay.scoring import scored_duration_s
from mrc.trace import PrefixTrace, Trace
from mrc.units import as_list, split_quantity
from mrc.warnings import ResultWarning

#: For a policy that sees every block, blocks are made larger until one replay has no more than this many, or until what
#: each prompt loses at its end, half a block, is this share of the misses that no cache saves.
_MOST_BLOCKS, _MOST_ADDED_MISSES = 1_000_000, 0.1
_HIGHEST_PRICE_USD = 1e9


class PlanSetup(NamedTuple):
    setup: FleetSetup
    space: Space
    #: Dollars per GB or GPU, of what is bought.
    purchase: dict[str, float]


def set_up(options: PlanOptions) -> PlanSetup:
    """All that can be checked before the trace is read."""
    budgets = (*options.budget, *_class_budgets(options))
    setup = FleetSetup(options.part(FleetOptions).changed(system=options.current, budget=budgets or None))
    bought = _prices(options.purchase, setup, "--purchase")
    rents = {name: savings.rent_of(name, usd) for name, usd in bought.items()} | _prices(
        options.price, setup, "--price"
    )
    setup = FleetSetup(setup.options.changed(gpu_price=rents.pop("gpu"))) if "gpu" in rents else setup
    system, gpus = setup.system, choose_gpus(options, setup.catalog)
    if len(gpus) > 1 and (system.gpu_price or system.ownership):
        raise MrcError("one GPU price cannot stand for several GPUs. Give each its own in a --catalog file.")
    # Without a current system, the one GPU that is named is the one that logged.
    is_other_gpu = options.current is not None and gpus[0] not in (None, (system.gpu or DEFAULT_GPU).lower())
    if system.kv_tokens and (len(gpus) > 1 or is_other_gpu):
        raise MrcError("kv_tokens holds for the GPU that logged it. Leave it out to plan for other GPUs.")
    check_budgets(system, setup.catalog.tiers, timed=True)
    return PlanSetup(setup, choose_space(setup, options, rents), bought)


def _class_budgets(options: PlanOptions) -> Iterator[str]:
    for measure, targets in ("p99", options.ttft_p99_s), ("tpot_p99", options.tpot_p99_s):
        yield from (f"{name}:{measure}={limit_s!r}s" for name, limit_s in (targets or {}).items() if name != "*")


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


def prepare(setup: FleetSetup, trace: Trace, options: PlanOptions) -> Simulator:
    if not isinstance(trace, PrefixTrace):
        raise MrcError(f"a plan needs requests, and {trace.origin} is an object trace. `mrc analyze` sizes its cache.")
    simulator, system = setup.prepare(trace), setup.system
    workload = simulator.workload
    assert isinstance(workload, PrefixWorkload)
    if not (scored_duration_s(workload) or system.scheduler.clients):
        remedy = "Give --rate" if len(workload.steps) - workload.first_scored > 1 else "It has one request to score"
        raise MrcError(f"a plan needs to know how fast requests come, and {trace.origin} does not say. {remedy}.")
    if not workload.steps.input_tokens[workload.scored_steps].any():
        raise MrcError(f"{trace.origin} has no input tokens to plan for.")
    if options.tpot_p99_s and not (workload.trace.numbers("output_tokens", int)[workload.scored_steps] > 1).any():
        raise MrcError(f"--tpot-p99 needs replies of over one token, and {trace.origin} has none.")
    policies = {*options.policy, *(tier.policy or system.policy for tier in system.tiers)}
    return simulator if policies == {"lru"} else with_larger_blocks(simulator)


def with_larger_blocks(simulator: Simulator) -> Simulator:
    """LRU works on runs of blocks, at any block size alike. Other policies take time for each."""
    assert isinstance(simulator.workload, PrefixWorkload)
    setup, blocks = simulator.setup, simulator.workload.steps
    largest_tokens = 2 * _MOST_ADDED_MISSES * (blocks.input_tokens - simulator.runner.reuse().seen_before).mean()
    excess = min(blocks.stored_blocks.sum() / _MOST_BLOCKS, largest_tokens / blocks.block_tokens)
    if setup.rules.block_size is not None or excess < 2:
        return simulator
    block_tokens = blocks.block_tokens * 2 ** int(math.log2(excess))
    simulator = FleetSetup(setup.options.changed(block_size=block_tokens), setup.system).prepare(
        simulator.workload.trace
    )
    text = (
        f"To search quickly, blocks are {block_tokens:,} tokens here. Smaller ones hit a little more; "
        "give --block-size to choose."
    )
    simulator.warnings.append(ResultWarning("larger-blocks", text))
    return simulator


def complete_space(search: Search, space: Space, options: PlanOptions) -> Space:
    """With what depends on the trace: the servings that hold its longest request, and a TTL that keeps most hits."""
    if not len(search.bounds.rows):
        raise MrcError("--max-context refuses every request, which leaves nothing to plan for.")
    varied, catalog, counts = varied_dimensions(options), search.setup.catalog, space.prefill_nodes
    if not options.ttl and "ttl" in varied:
        ttl_s = ttl_keeping_s(search.simulator.runner.reuse().reuses(), 0.99)
        space = replace(space, settings={**space.settings, "ttl": ("none", f"{ttl_s}s")})
    every = [
        serving
        for gpu in choose_gpus(options, catalog)
        for serving in servings_on(gpu, space.base, catalog, varied, search.bounds.longest_tokens)
    ]
    allowed = [one for one in every if counts is None or (any(counts) if one.is_disaggregated else 0 in counts)]
    if not allowed:
        raise MrcError("--prefill-nodes cannot add or remove those nodes in a system that is tied to its own layout.")
    if not (usable := [serving for serving in allowed if search.fits(space, serving)]):
        # Laying it out says why it cannot run.
        search.bare(space, allowed[0])
    return replace(space, servings=tuple(usable))

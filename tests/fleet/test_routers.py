"""The routers that need no state of the fleet. The others have their twins in tests/naive/fleet_routers.py."""

import random
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest

from mrc.fleet.loop.params import RouterParams
from mrc.fleet.loop.run import replay_fleet
from tests.fleet.cases import fleet_params, random_traffic, tier


def test_random_draws_each_node_alike_whatever_it_drew_before():
    _, runner = random_traffic(random.Random(0), count=1801)
    fleets = [fleet_params([tier(9)], 3, router=RouterParams("random"), seed=seed) for seed in (0, 0, 1)]
    first, again, other = (replay_fleet(runner, fleet, timed=False).ranks for fleet in fleets)
    assert first.tolist() == again.tolist()
    for pairs in (Counter(pairwise(first)), Counter(zip(first, other, strict=True))):
        # Chi-squared with 8 degrees of freedom, at 0.1%.
        assert sum((pairs[pair] - 200) ** 2 / 200 for pair in np.ndindex(3, 3)) < 26.1


@pytest.mark.parametrize("seed", range(6))
def test_prefix_hash_goes_by_the_first_blocks_alone(seed):
    case, runner = random_traffic(random.Random(seed), count=200)
    fleet = fleet_params([tier(9)], 3, router=RouterParams("prefix-hash", hash_tokens=8))
    ranks_of = defaultdict(set)
    for step, rank in zip(case.naive_steps(), replay_fleet(runner, fleet, timed=True).ranks, strict=True):
        ranks_of[tuple(use.key for use in step.uses[: 8 // case.rules.block_size] if use.worth)].add(rank)
    # Prompts without a whole block go round.
    assert ranks_of.pop(()) == {0, 1, 2}
    assert {tuple(ranks) for ranks in ranks_of.values()} == {(0,), (1,), (2,)}


@pytest.mark.parametrize("timed", [False, True])
def test_a_placement_overrides_the_router(timed):
    rng = random.Random(0)
    placement, (_, runner) = np.array(rng.choices(range(3), k=40)), random_traffic(rng)
    fleet = fleet_params([tier(9)], 3, router=RouterParams("kv-aware"))
    assert replay_fleet(runner, fleet, timed=timed, placement=placement).ranks.tolist() == placement.tolist()

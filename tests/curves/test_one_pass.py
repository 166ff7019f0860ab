import itertools
from contextlib import nullcontext

import numpy as np
import pytest

from mrc.curves.bitset import BitSet
from mrc.curves.distances import COLD, distances_in_bytes, distances_in_objects
from mrc.curves.lifetimes import (
    age_percentiles_us,
    blocks_within_depths,
    mean_working_sets,
    object_holds,
    prefix_holds,
    ttl_surface,
)
from mrc.curves.tally import Tally
from mrc.jit import uncompiled
from mrc.policies.spec import PolicySpec
from mrc.replay.runner import Cell
from mrc.replay.scoring import Rules
from tests.naive import curves as naive
from tests.naive.policies.registry import replay
from tests.naive.steps import access_steps, prefix_trace, random_accesses, random_requests, request_steps
from tests.policies.cases import BLOCK_TOKENS, SHAPES, Case

LRU, OPT = PolicySpec.parse("lru"), PolicySpec.parse("opt")
RULES = [{}, {"ttl": "3s"}, {"warmup": "30%"}, {"ttl": "8s", "warmup": "5s"}]


def per_row(case, per_use):
    return [sum(step) for step in per_use] if case.kind == "prefix" else [hit for step in per_use for hit in step]


@pytest.mark.parametrize("block_tokens", [1, 2, 5, 64])
@pytest.mark.parametrize("partial_block", [False, True])
def test_runs_give_each_blocks_stack_distance(block_tokens, partial_block):
    for seed in range(15):
        rows = random_requests(seed, 300 if seed == 0 else 40)
        workload, _ = Rules(block_size=block_tokens, partial_block=partial_block).prepare(prefix_trace(rows))
        steps = request_steps(rows, block_tokens, partial_block)
        found = [[None] * len(step.uses) for step in steps]
        for step, _, depth, length, distance in zip(*workload.runs, strict=True):
            found[step][depth : depth + length] = range(distance + 1, distance + length + 1)
        assert found == naive.stack_distances(steps)
        assert workload.steps.key_count == len({use.key for step in steps for use in step.uses})


@pytest.mark.parametrize("shape", SHAPES[2:])
def test_object_distances(shape):
    for seed in range(0, 12, 2):
        case = Case.random(shape, seed, scale=8 if seed == 0 else 1)
        measure = distances_in_bytes if case.in_bytes else distances_in_objects
        expected = per_row(case, naive.stack_distances(case.naive_steps()))
        assert measure(case.runner().workload.steps).tolist() == [
            COLD if value is None else value for value in expected
        ]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rules", RULES, ids=str)
def test_lru_equals_a_plain_cache_at_every_size(shape, rules):
    for seed in range(4):
        case = Case.random(shape, seed, **rules)
        runner, steps = case.runner(), case.naive_steps()
        reuse, scored = runner.reuse(case.in_bytes), runner.workload.first_scored_row
        for capacity in [1, 2, 3, 7, 16, 45, 1000]:
            cache, expected, _ = replay(LRU.layers, steps, capacity, runner.ttl_us, runner.workload.first_scored)
            with nullcontext() if reuse.is_exact(capacity) else uncompiled():
                outcome = runner.run(Cell(LRU, capacity, case.in_bytes))
            assert (outcome.hits.tolist(), outcome.written) == (expected, cache.written)
            if reuse.is_exact(capacity):
                assert reuse.curve.hits_at(capacity) == sum(expected[scored:])


@pytest.mark.parametrize("shape", SHAPES)
def test_capacity_for_is_the_smallest_that_reaches(shape):
    case = Case.random(shape, 2)
    curve = case.runner().reuse(case.in_bytes).curve
    hits = curve.hits_at(np.arange(1000)).tolist()
    assert hits[-1] == curve.ceiling > 0
    for wanted in range(1, curve.ceiling + 1):
        assert curve.capacity_for(wanted) == next(size for size, reached in enumerate(hits) if reached >= wanted)


@pytest.mark.parametrize("shape", SHAPES[:4])
@pytest.mark.parametrize("rules", RULES, ids=str)
def test_opt_equals_its_rule(shape, rules):
    for seed in range(3):
        case = Case.random(shape, seed, **rules)
        runner, steps = case.runner(), case.naive_steps()
        # A larger size builds on the one before, and a smaller one starts anew.
        for capacity in [1, 2, 7, 7, 30, 3, 12]:
            expected = naive.optimum(steps, capacity, runner.workload.first_scored, runner.ttl_us)
            assert runner.run(Cell(OPT, capacity)).hits.tolist() == per_row(case, expected)


def test_opt_is_the_best_schedule_even_with_replies():
    for seed in range(25):
        rows = random_requests(seed, 9)
        runner = Case("requests", rows, Rules(block_size=5)).runner()
        for capacity in (1, 2, 3):
            assert runner.run(Cell(OPT, capacity)).hits.sum() == 5 * naive.best_by_search(
                request_steps(rows, 5), capacity
            )


@pytest.mark.parametrize("sizes", ["fixed", "equal"])
def test_opt_in_bytes_bounds_the_best_schedule(sizes):
    for seed, capacity in itertools.product(range(12), [3, 7]):
        rows = random_accesses(seed, 16, grouped=seed % 2, sizes=sizes)
        steps = access_steps(rows, True)
        bound = Case("bytes", rows, Rules()).runner().run(Cell(OPT, capacity, True)).hits.sum()
        smallest = min(row["size_bytes"] for row in rows)
        as_equals = sum(map(sum, naive.optimum(steps, capacity // smallest)))
        assert bound == min(as_equals, naive.pfoo_lower(steps, capacity))
        best = naive.best_by_search(steps, capacity)
        assert bound == best if sizes == "equal" else bound >= best


@pytest.mark.parametrize("shape", ["requests", "short blocks", "accesses", "bytes"])
def test_the_ttl_surface_equals_a_cache_per_cell(shape):
    case = Case.random(shape, 6, warmup=5)
    steps, ttls_us, capacities = case.naive_steps(), [500_000, 2_000_000, 9_000_000], [7, 8, 25]
    surface = ttl_surface(
        case.runner().reuse(case.in_bytes).reuses(), np.array(ttls_us), np.array(capacities), BLOCK_TOKENS
    )
    expected = [
        [sum(replay(LRU.layers, steps, size, ttl)[1][5:]) for size in [*capacities, 10**6]] for ttl in [*ttls_us, None]
    ]
    assert surface.tolist() == expected


@pytest.mark.parametrize("shape", ["requests", "short blocks", "accesses", "bytes"])
def test_age_percentiles_give_the_shortest_ttl_that_keeps_the_hits(shape, monkeypatch):
    monkeypatch.setattr("mrc.curves.lifetimes._REUSES_PER_GROUP", 7)
    case = Case.random(shape, 6)
    steps, reuses, capacities = case.naive_steps(), case.runner().reuse(case.in_bytes).reuses(), [7, 25, 10**6]
    hits = np.array([sum(replay(LRU.layers, steps, size)[1]) for size in capacities])
    ages_us = age_percentiles_us(reuses, np.array([50, 95]), np.array(capacities[:-1]), BLOCK_TOKENS, hits)
    for size, all_hits, own_ages_us in zip(capacities, hits, ages_us.tolist(), strict=True):
        for percent, age_us in zip([50, 95], own_ages_us, strict=True):
            short, enough = (sum(replay(LRU.layers, steps, size, ttl_us)[1]) for ttl_us in (age_us, age_us + 1))
            assert 100 * short < percent * all_hits <= 100 * enough


@pytest.mark.parametrize("shape", ["requests", "groups", "bytes"])
def test_mean_working_sets(shape):
    case = Case.random(shape, 2)
    workload, windows_us = case.runner().workload, [1_000_000, 10_000_000]
    if case.kind == "prefix":
        holds = prefix_holds(workload.steps, workload.runs, workload.time_us)
    else:
        holds = object_holds(workload.steps, workload.time_us, case.in_bytes)
    expected = [naive.mean_working_set(case.naive_steps(), window_us, 500_000) for window_us in windows_us]
    assert mean_working_sets(*holds, np.array(windows_us)).tolist() == pytest.approx(expected)


def test_working_set_by_depth():
    case = Case.random("requests", 3)
    depths = {use.key: use.depth for step in case.naive_steps() for use in step.uses}
    found = blocks_within_depths(case.runner().workload.steps, np.array([1, 4, 100]))
    assert found.tolist() == [sum(depth < limit for depth in depths.values()) for limit in (1, 4, 100)]


def test_lineage_follows_logged_conversations():
    case = Case.random("requests", 5)
    lineage, rows = case.runner().workload.lineage, [step.row for step in case.naive_steps()]
    names = list(dict.fromkeys(row["conversation"] for row in rows))
    assert lineage.turns.tolist() == [row["turn"] for row in rows]
    assert lineage.conversations.tolist() == [names.index(row["conversation"]) for row in rows]


def test_lineage_is_inferred_from_who_made_the_deepest_block():
    def request(*chains):
        tokens = [(chain, offset) for chain, length in chains for offset in range(length)]
        return {"tokens": tokens, "input_tokens": len(tokens)}

    system = 0, 4
    first, other = (
        [request(system, (1, length)) for length in (4, 8, 9, 12)],
        [request(system, (2, 4)), request(system, (2, 8))],
    )
    rows = [
        request(system, (3, 4)),
        request(system, (4, 4)),
        first[0],
        other[0],
        first[1],
        first[2],
        other[1],
        first[3],
    ]
    lineage = Rules(block_size=4).prepare(prefix_trace(rows))[0].lineage
    assert lineage.turns[2:].tolist() == [0, 0, 1, 2, 1, 3]
    assert lineage.previous[2:].tolist() == [-1, -1, 2, 4, 3, 5]


@pytest.mark.parametrize("size", [1, 16, 17, 5000])
def test_tally_and_bit_set(size):
    rng = np.random.default_rng(size)
    tally, values, bits, members = Tally.of_size(size), np.zeros(size, int), BitSet.of_size(size), set()
    for index, other in rng.integers(size, size=(200, 2)).tolist():
        tally.add(index, other - 3)
        values[index] += other - 3
        assert tally.after(other) == values[other + 1 :].sum()
        if other % 3 == 0 and members:
            bits.discard(max(members))
            members.remove(max(members))
        bits.add(index)
        members.add(index)
        assert bits.highest() == max(members)

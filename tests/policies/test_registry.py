"""What must hold for every registered policy and part.

Each policy is compiled for one shape of trace, the one that other tests also use, and the parts are compiled together.
The rest runs uncompiled, with every index checked. MRC_TEST_COMPILE_ALL=1 compiles everything, which is slow.
"""

from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import get_type_hints

import msgspec
import numpy as np
import pytest

from mrc import MrcError
from mrc.jit import uncompiled
from mrc.policies.registry import PARTS, POLICIES, find_class
from mrc.policies.spec import PolicySpec, parameter_defaults
from mrc.replay.runner import Cell
from mrc.replay.single import Replay
from tests.naive.policies.registry import ENGINE_TWINS, TWINS, replay
from tests.policies.cases import BLOCK_TOKENS, COMPILES_ALL, COST_PER_TOKEN, SHAPES, Case, small_policy

NAMES = [name for name in POLICIES | PARTS if name != "hybrid"]
ONLINE = [name for name in NAMES if not find_class(name).traits.offline]
COMBINED = [("lfru", "layer-budget", "hot-experts", "next-layer"), ("ema", "anchors", "head-budget", "rope-prefetch")]
COMBINED += [("sieve", "second-sight", "prefetch"), ("arc", "hot-zone", "retain"), ("extent-lru:fetch=true:extent=3",)]
STACKS = [("fifo", "second-sight", "size", "bypass", "retain"), ("lru", "tinylfu", "warm", "prefetch")]
STACKS += [("fifo", "hot-experts", "next-layer"), ("fifo", "anchors", "rope-prefetch"), ("fifo", "head-budget")]
STACKS += [("fifo", "leaf-first")]
FOR_OBJECTS = [name for name, place in POLICIES.items() if place.startswith("classic.")]
FOR_OBJECTS += [
    "extent-lru",
    "hot-zone",
    "regret",
    "prefetch",
    "least-stale",
    "lfru",
    "ema",
    "next-layer",
    "rope-prefetch",
]
FOR_OBJECTS += ["head-budget"]


def is_compiled(names, shape):
    has_own_kernel = names in STACKS or names[0] in POLICIES
    return COMPILES_ALL or (has_own_kernel and shape == ("accesses" if names[-1] in FOR_OBJECTS else "requests"))


def cases_for(choice, seeds, **rules):
    needs_warmup = any(layer.name == "warm" for layer in choice.layers)
    made = (
        Case.random(shape, seed, warmup=10 if needs_warmup or seed % 3 == 2 else None, **rules)
        for shape in SHAPES
        for seed in seeds
    )
    return [case for case in made if case.suits(choice)]


def capacities(runner, choice, *wanted):
    least = runner.least_capacity([choice])
    return [least - 1 + capacity for capacity in wanted]


def assert_equals_twin(case, choice, wanted):
    with uncompiled():
        runner = case.runner(seed=3)
        sizes = capacities(runner, choice, *wanted)
    first_scored, steps = runner.workload.first_scored, case.naive_steps(choice.is_engine)
    for capacity in sizes:
        outcome = case.replay(runner, choice, capacity)
        if choice.is_engine:
            expected = ENGINE_TWINS[choice.text](steps, capacity, BLOCK_TOKENS, ttl_us=runner.ttl_us)
        else:
            settings = {"block_tokens": BLOCK_TOKENS, "cost_per_depth": COST_PER_TOKEN * BLOCK_TOKENS}
            settings = settings if case.kind == "prefix" else {}
            cache, expected, stranded = replay(
                choice.layers, steps, capacity, runner.ttl_us, first_scored, seed=3, **settings
            )
            assert (outcome.written, outcome.prefetched) == (cache.written, cache.prefetched), (case.shape, capacity)
            assert outcome.stranded is None or outcome.stranded.tolist() == stranded
        assert outcome.hits.tolist() == expected, (case.shape, capacity)


def test_every_name_has_a_twin():
    assert set(POLICIES | PARTS) == {*TWINS, *ENGINE_TWINS}


def test_every_part_is_compiled_somewhere():
    # The two budgets are one struct.
    assert set(PARTS) <= {*POLICIES, "layer-budget", *(name for stack in STACKS for name in stack)}


@pytest.mark.parametrize(
    "names", [(name,) for name in NAMES if COMPILES_ALL or name in POLICIES] + STACKS, ids="+".join
)
def test_compiled_equals_twin(names):
    choice = small_policy(*names)
    cases = [case for case in cases_for(choice, range(6)) if is_compiled(names, case.shape)]
    assert cases
    for case in cases:
        assert_equals_twin(case, choice, [1, 2, 5, 12, 30])


@pytest.mark.parametrize("names", [(name,) for name in NAMES] + COMBINED, ids="+".join)
def test_equals_twin_on_every_shape(names):
    choice = small_policy(*names)
    # SGLang has no TTL, so its twin has none.
    expiring = [] if names == ("sglang",) else cases_for(choice, [11], ttl="6s")
    with uncompiled():
        for case in cases_for(choice, [8]) + expiring:
            assert_equals_twin(case, choice, [1, 9, 20])


@pytest.mark.parametrize("name", NAMES)
def test_stays_within_capacity_and_opt(name):
    choice = small_policy(name)
    with uncompiled():
        for case in cases_for(choice, [13], ttl="20s"):
            runner = case.runner()
            for capacity in capacities(runner, choice, 1, 11):
                setup = runner.setup(Cell(choice, capacity, case.in_bytes))
                run = Replay(setup, choice.create(setup), runner.ttl_us)
                cache = run.store.cache
                for _ in run.steps():
                    held = np.flatnonzero(cache.presence).tolist()
                    assert sum(map(cache.size, held)) == cache.used() <= capacity
                if not choice.prefetches and not case.rules.partial_block:
                    scored = slice(runner.workload.first_scored_row, None)
                    bound = runner.run(Cell(PolicySpec.parse("opt"), capacity, case.in_bytes))
                    assert run.stream.hits[scored].sum() <= bound.hits.sum()


@pytest.mark.parametrize("name", ONLINE)
def test_sees_no_future_and_repeats(name):
    choice = small_policy(name)
    for case in cases_for(choice, [4]):
        if case.shape not in ("requests", "accesses", "groups in bytes"):
            continue
        with nullcontext() if COMPILES_ALL else uncompiled():
            runner = case.runner(seed=5)
            (capacity,) = capacities(runner, choice, 15)
            whole, again = (case.replay(runner, choice, capacity).hits.tolist() for _ in range(2))
            half = case.replay(case.first_half().runner(seed=5), choice, capacity).hits.tolist()
        assert whole == again
        assert whole[: len(half)] == half
        assert any(half)


def test_the_seed_changes_the_draws():
    case, choice = Case.random("accesses", 1), PolicySpec.parse("random")
    assert len({tuple(case.replay(case.runner(seed), choice, 8).hits) for seed in range(4)}) > 1


@pytest.mark.parametrize("name", list(ENGINE_TWINS))
def test_an_engine_refuses_a_cache_below_the_largest_request(name):
    case, choice = Case.random("requests", 0), PolicySpec.parse(name)
    runner = case.runner()
    largest = max(-(-step.stored_tokens // BLOCK_TOKENS) for step in case.naive_steps(engine=True))
    with pytest.raises(MrcError, match=f"largest request: {largest} blocks"):
        runner.run(Cell(choice, largest - 1))


@pytest.mark.parametrize("name", [name for name in POLICIES if name not in ("hot-zone", "hybrid")])
def test_every_part_combines_with_every_policy(name):
    with uncompiled():
        for part in PARTS:
            choice = small_policy(name, part)
            traits = choice.layers[-1].cls.traits
            is_refused = (traits.overrules and (choice.is_engine or name == "vllm-arc")) or (
                choice.is_offline and (choice.prefetches or traits.preload)
            )
            for case in cases_for(choice, [2], ttl="20s"):
                if case.shape not in ("requests", "groups in bytes"):
                    continue
                if is_refused:
                    with pytest.raises(MrcError, match="cannot run"):
                        case.replay(case.runner(), choice, 100)
                elif choice.is_engine:
                    outcome, bound = (case.runner().run(Cell(one, 30)) for one in (choice, PolicySpec.parse("opt")))
                    assert 0 < outcome.hits[10:].sum() <= bound.hits.sum()
                else:
                    assert_equals_twin(case.first_half(), choice, [10])


def test_the_earlier_name_of_extent_lru_still_stands_for_it():
    assert find_class("hybrid") is find_class("extent-lru")
    assert PolicySpec.parse("hybrid:extent=4").text == "hybrid:extent=4"


NUMERIC = [
    (name, key)
    for name in NAMES
    for key, default in parameter_defaults(find_class(name)).items()
    if not isinstance(default, bool | str)
]


@pytest.mark.parametrize(("name", "key"), NUMERIC)
def test_a_parameter_has_a_range_and_runs_at_both_ends(name, key):
    for value in ("1e30", "nan", "inf", "-1", "-1e30"):
        with pytest.raises(MrcError):
            PolicySpec.parse(f"{name}:{key}={value}")
    kind = msgspec.inspect.type_info(get_type_hints(find_class(name).create, include_extras=True)[key])
    least = kind.ge if kind.gt is None else np.nextafter(kind.gt, 1)
    most = kind.le if kind.lt is None else np.nextafter(kind.lt, 0)
    ran = 0
    for value in (least, most, 1e-30):
        # Two shares may add up to too much, and a whole number cannot be tiny.
        with suppress(MrcError), uncompiled():
            policy = PolicySpec.parse(f"{name}:{key}={value}")
            case = cases_for(policy, [1])[0]
            # Fetching at the longest distance is slow in plain Python.
            case = replace(case, rows=case.rows[: 1 if policy.reach > 100 else 40])
            runner = case.runner()
            case.replay(runner, policy, *capacities(runner, policy, 8))
            ran += 1
    assert ran


def test_a_prefetch_distance_that_would_exhaust_memory_is_refused(monkeypatch):
    monkeypatch.setenv("MRC_MAX_MEMORY", "1MiB")
    with pytest.raises(MrcError, match="prefetch distance of 65535 would take"), uncompiled():
        Case.random("accesses", 1).runner().run(Cell(PolicySpec.parse("extent-lru:extent=65536:fetch=true"), 8))

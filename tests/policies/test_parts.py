"""What each part promises, whatever policy is inside it."""

import numpy as np
import pyarrow as pa
import pytest

import mrc
from mrc import MrcError
from mrc.jit import uncompiled
from mrc.policies.registry import POLICIES, find_class
from mrc.replay.runner import Cell
from mrc.replay.single import Replay
from tests.policies.cases import Case, small_policy
from tests.policies.scenes import accesses, beside_lru

TRAITS = {name: find_class(name).traits for name in POLICIES}
OVERRULED = [
    name for name, traits in TRAITS.items() if "prefix" in traits.kinds and not (traits.engine or traits.is_final)
]
# These can turn a block away after its child has come in.
REFUSING = {"gdsf", "regret"}


def hits_of(table, policy, size, **options):
    return beside_lru(table, policy, size, debug=True, **options)


@pytest.mark.parametrize("name", OVERRULED)
def test_retain_evicts_nothing_young_while_something_old_can_go(name):
    case, choice, evictions = Case.random("requests", 7), small_policy(name, "retain"), 0
    with uncompiled():
        runner = case.runner()
        setup = runner.setup(Cell(choice, 30))
        replay = Replay(setup, choice.create(setup))
        cache, last_use_us, before = replay.store.cache, {}, set()
        for _ in replay.steps():
            asked = {cache.step_key(position) for position in range(cache.step_length())}
            last_use_us |= dict.fromkeys(asked, cache.now_us())
            held = set(np.flatnonzero(cache.presence).tolist())
            young = {key for key in before if cache.now_us() - last_use_us[key] < 4e6}
            assert not (young - held and (before - young) & held)
            evictions += len(before - held)
            before = held
    assert evictions > 20


@pytest.mark.parametrize("name", sorted(set(OVERRULED) - REFUSING))
def test_leaf_first_strands_nothing(name):
    with uncompiled():
        for case in (Case.random("requests", 1), Case.random("short blocks", 2, ttl="9s")):
            outcome = case.replay(case.runner(), small_policy(name, "leaf-first"), 14)
            assert outcome.evictions > 20
            assert not outcome.stranded.any()


def test_stranded_blocks_are_counted_and_hit_under_the_any_rule():
    trace = mrc.synth("chat", requests=60, set=["arrivals.lead_in=0s", "arrivals.rate=0.02"])
    leading, any_block = (hits_of(trace, "random", 40, hit_rule=rule)[1] for rule in ("leading", "any"))
    assert leading["stranded_tokens"] > 0
    assert any_block["hits"] == leading["hits"] + leading["stranded_tokens"]


@pytest.mark.parametrize("part", ["second-sight", "tinylfu"])
def test_admission_keeps_one_off_keys_out(part):
    lru, own = hits_of(
        accesses(np.column_stack([np.arange(600) % 15, 100 + np.arange(600)]).ravel()), f"lru+{part}", 20
    )
    assert (lru["hits"], own["hit_ratio"] > 0.4) == (0, True)


def test_size_and_bypass_write_nothing_that_they_refuse():
    table = pa.table({"key": [1, 2, 1, 2], "size_bytes": [10, 2000] * 2, "cacheable": [False, True] * 2})
    small, marked = (hits_of(table, policy, "1MB")[1] for policy in ("lru+size:max_bytes=1KB", "lru+bypass"))
    assert (small["hits"], small["written_bytes"]) == (1, 10)
    assert (marked["hits"], marked["written_bytes"]) == (1, 2000)


def test_prefetched_bytes_count_as_moved_and_unused_ones_as_waste():
    lru, own = hits_of(accesses(range(100)), "lru+prefetch:depth=4", 50, object_size=10)
    assert (lru["hits"], own["hits"]) == (0, 98)
    assert (own["prefetched_bytes"], own["prefetched_unused_bytes"], own["miss_bytes"]) == (1020, 40, 1040)


def test_a_warm_start_loads_what_the_warm_up_used_most():
    warm_up = [1, 1, 1, 2, 2, 3, 4, 5]
    lru, own = hits_of(accesses([*warm_up, 1, 6]), "lru+warm", 2, warmup=len(warm_up), object_size=10)
    assert (lru["hits"], own["hits"]) == (0, 1)
    assert (own["prefetched_bytes"], own["prefetched_unused_bytes"], own["miss_bytes"]) == (20, 10, 30)


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        ("vllm", "needs a trace of kind prefix"),
        ("segmented", "needs times"),
        ("lru+warm", "Give --warmup"),
        ("lru+bypass", "marks nothing as uncacheable"),
        ("lru+size", "needs objects with sizes"),
        ("belady+prefetch", "offline policy"),
        ("lru+arc", "only parts can follow"),
        ("opt+retain", "opt is a bound"),
        ("s3fifo:smal=0.2", "Did you mean 'small'"),
        ("s3fifo:small=2", "s3fifo: small = 2 .* from 0 to 1"),
        ("s3fifo:small", "write small=VALUE"),
    ],
)
def test_what_cannot_run_is_refused_with_the_reason(policy, reason):
    with pytest.raises(MrcError, match=reason):
        mrc.analyze(accesses([1, 2, 1]), policy=f"lru,{policy}")

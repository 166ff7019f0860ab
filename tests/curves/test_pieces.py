"""The kernels that carry a trace from piece to piece."""

import random

import numpy as np
import pyarrow as pa
import pytest

from mrc.curves.distances import COLD
from mrc.curves.grid import GridCurve
from mrc.curves.lru import resident_blocks, resident_by_capacity
from mrc.curves.numbering import Numbering, key_identities
from mrc.curves.runs import WEIGHT_OF_ONE
from mrc.curves.stacks import ChainStack, KeyStack, ages_us
from mrc.curves.tally import Tally


def test_keys_are_numbered_by_first_appearance():
    rng, numbering, plain = np.random.default_rng(0), Numbering(), {}
    for count in (0, 1, 5, 3000, 40, 9000):
        keys = rng.integers(-2000, 2000, count) << rng.choice([0, 52], count)
        assert numbering.number(keys).tolist() == [plain.setdefault(key, len(plain)) for key in keys.tolist()]
        assert len(numbering) == len(plain)


def test_texts_have_equal_hashes_only_if_they_are_equal():
    rng = random.Random(0)
    texts = ["".join(rng.choices("\0a", k=rng.randrange(20))) for _ in range(3000)]
    hashes = key_identities(pa.chunked_array([pa.array(["skipped", *texts], pa.large_string())]).slice(1)).tolist()
    assert len(set(texts)) == len(set(hashes)) == len(set(zip(texts, hashes, strict=True)))


@pytest.mark.parametrize(("count", "size"), [(1, 1), (16, 16), (17, 40), (300, 5000)])
def test_a_tally_is_built_at_once(count, size):
    amounts = np.random.default_rng(count).integers(0, 99, count)
    after = Tally.of_amounts(amounts, size).after_each(np.arange(size))
    assert after.tolist() == [amounts[index + 1 :].sum() for index in range(size)]


def test_a_grid_is_exact_at_its_capacities_however_large():
    rng = np.random.default_rng(0)
    starts, lengths = rng.integers(0, 2 ** rng.integers(1, 61, 60)), rng.integers(1, 2**30, 60)
    asked = [int(start) + step for start in starts for step in (-1, 0, 1, 77) if start]
    ramps, steps = GridCurve(asked), GridCurve(asked)
    ramps.add_corners(np.append(starts, starts + lengths), np.repeat([64, -64], 60))
    steps.add_hits(steps.places(np.append(starts, COLD)))
    assert set(asked) <= set(ramps.capacities.tolist())
    assert np.array_equal(ramps.hits, 64 * np.clip(ramps.capacities[:, None] - starts, 0, lengths).sum(axis=1))
    assert np.array_equal(steps.hits, (starts <= steps.capacities[:, None]).sum(axis=1))


def test_a_key_stack_equals_a_list_through_many_packings():
    rng = np.random.default_rng(0)
    key_bytes, last_use_us = rng.integers(0, 9, 30), np.zeros(30, np.int64)
    stack, plain, used_us = KeyStack(30, key_bytes), [], {}
    for now_us in range(300):
        keys = rng.permutation(30)[: rng.integers(1, 5)].astype(np.int32)
        expected = [key_bytes[plain[plain.index(key) :]].sum() if key in plain else COLD for key in keys]
        assert stack.push(keys, np.array([0, len(keys)]), key_bytes[keys]).tolist() == expected
        ages = ages_us(keys, np.full(len(keys), now_us), last_use_us)
        assert ages.tolist() == [now_us - used_us.get(key, 0) for key in keys]
        plain, used_us = [*(key for key in plain if key not in keys), *keys], used_us | dict.fromkeys(keys, now_us)


def test_a_chain_stack_weighs_the_blocks_of_other_requests_through_many_packings():
    rng, stack, plain = random.Random(0), ChainStack(8), []
    for now_us in range(300):
        # Chain 0 is the top, and a negative chain never comes again.
        path = [(0, 3, 1), (rng.choice([-1, *range(1, 8)]), rng.randint(1, 6), 5)][: rng.choice([1, 2, 2])]
        own = [
            ((chain if chain >= 0 else -1 - now_us, n), weight) for chain, blocks, weight in path for n in range(blocks)
        ]
        places = {block: place for place, (block, _) in enumerate(plain)}
        expected = [
            (depth + sum(other[1] for other, _ in plain[: places[block]] if other not in own), plain[places[block]][1])
            for depth, block in enumerate(own)
            if block in places
        ]
        chains, lengths, weights = np.array(path, np.int32).T.copy()
        spans = np.array([0, len(path)]), chains, lengths
        runs, ages = stack.push(*spans, np.array([now_us]), weights.astype(np.int64) * WEIGHT_OF_ONE)
        found = zip(runs.distance, runs.length, ages, strict=True)
        assert [(distance + n, now_us - age) for distance, length, age in found for n in range(length)] == expected
        by_capacity = resident_by_capacity(runs, 1, np.array([2, 50]))
        assert by_capacity.tolist() == [resident_blocks(runs, 1, capacity).tolist() for capacity in (2, 50)]
        plain = [*((block, now_us) for block in own), *(used for used in plain if used[0] not in own)]
    assert len(stack._time_us) < 100

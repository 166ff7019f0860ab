import itertools
import json
import math
import random

import numpy as np
import pytest

from mrc.ingest.formats.key_value import fill_unknown_sizes
from mrc.ingest.records.hashes import parse_lists
from mrc.ingest.records.json_scan import RecordScanner
from mrc.ingest.trace.prompt_stores import token_depths
from mrc.ingest.trace.tree import PrefixTree
from tests.naive import ingest as naive

SEEDS = range(20)


def random_sequences(generator, alphabet):
    """Repeats, prefixes, extensions, forks and empty prompts."""
    sequences = [[]]
    for _ in range(generator.randint(1, 60)):
        earlier = generator.choice(sequences)
        kept = generator.choice([len(earlier), generator.randint(0, len(earlier))])
        sequences.append(earlier[:kept] + generator.choices(alphabet, k=generator.randint(0, 6)))
    generator.shuffle(sequences)
    return sequences


def grow(sequences, generator, root_of=lambda at: 0):
    """Each sequence goes in as two parts, as a prompt and its reply do."""
    tree = PrefixTree(np.uint32)
    roots = [tree.add_root(), tree.add_root()]
    ends = []
    for at, sequence in enumerate(sequences):
        node, cut = np.array([roots[root_of(at)]]), generator.randint(0, len(sequence))
        for part in (sequence[:cut], sequence[cut:]):
            node = tree.insert(np.array(part, np.uint64), np.array([0, len(part)]), node)
        ends.append(node[0])
    return tree, np.array(ends)


@pytest.mark.parametrize("seed", SEEDS)
def test_paths_share_exactly_the_common_prefixes(seed):
    generator = random.Random(seed)
    # 2**32 + 1 is 1 to a store that failed to widen.
    sequences = random_sequences(generator, [0, 1, 2] + [2**32 + 1, 2**64 - 1] * (seed % 2))
    tree, ends = grow(sequences, generator, root_of=lambda at: at % 3 == 0)
    rows, chains, lengths = tree.paths(ends, tree.depths)
    spelled = [[] for _ in sequences]
    for row, chain, length in zip(rows, chains, lengths, strict=True):
        spelled[row] += [(chain, index) for index in range(length)]
    assert list(map(len, spelled)) == list(map(len, sequences))
    for one, other in itertools.combinations(range(len(sequences)), 2):
        common = naive.common_prefix(sequences[one], sequences[other]) * ((one % 3 == 0) == (other % 3 == 0))
        assert spelled[one][:common] == spelled[other][:common]
        assert len(set(spelled[one]) & set(spelled[other])) == common
    assert np.bincount(rows, minlength=1).max() <= math.log2(len(sequences)) + 1


def test_a_conversation_whose_every_turn_forks_keeps_short_paths():
    tree, ends = grow([[*range(turn), 1000 + turn] for turn in range(1, 200)], random.Random(0))
    assert np.bincount(tree.paths(ends, tree.depths)[0]).max() == 2


@pytest.mark.parametrize("seed", SEEDS)
def test_weighted_depths_sum_the_weights_of_a_prefix(seed):
    generator = random.Random(seed)
    sequences = random_sequences(generator, [1, 5, 9])
    tree, ends = grow(sequences, generator)
    assert tree.weighted_depths(lambda symbols: symbols.astype(np.int64))[ends].tolist() == list(map(sum, sequences))


@pytest.mark.parametrize("seed", SEEDS)
def test_token_depths_equal_their_twin(seed):
    generator = random.Random(seed)
    tree, ends = grow(random_sequences(generator, [0, 1]), generator)
    pinned = np.full(len(tree.depths), np.inf)
    for node in ends[::2]:
        pinned[node] = generator.randint(1, 30)
    expected = naive.token_depths(tree.parents.tolist(), tree.depths.tolist(), pinned.tolist(), 0.3)
    assert token_depths(tree.parents, tree.depths, pinned, 0.3).tolist() == expected
    assert all(expected[node] >= expected[parent] for node, parent in enumerate(tree.parents) if parent >= 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_hashes_are_equal_when_their_values_are(seed):
    generator = random.Random(seed)
    edges = [0, 1, 10, 2**32, 2**63 - 1, 2**63, 10**19 - 1, 10**19, 2**64 - 1]
    values = edges + [generator.getrandbits(64) for _ in range(5)]
    spellings = [lambda value: value]
    if seed % 4:
        values += [2**64, 2**64 + 1, 2 * 10**19, 2**128 + 1, 2**255 + 1, -(2**63) - 1, generator.getrandbits(256)]
    if seed % 4 > 1:
        spellings += [str, hex, lambda value: hex(value).upper(), lambda value: f"{value:#070x}", "{}.0".format]
        spellings += [lambda value: value - 2**64 if 2**63 <= value < 2**64 else value, "b{:x}".format]
    lists = [
        [generator.choice(spellings)(generator.choice(values)) for _ in range(generator.randint(0, 8))]
        for _ in range(40)
    ]
    separators = generator.choice([(",", ":"), (", ", ":"), (" ,\n  ", ":")])
    symbols, offsets, faults = parse_lists([json.dumps(words, separators=separators).encode() for words in lists])
    assert (faults == -1).all()
    assert np.diff(offsets).tolist() == list(map(len, lists))
    identities = [naive.hash_identity(word) for words in lists for word in words]
    assert len(set(zip(identities, symbols.tolist(), strict=True))) == len(set(identities)) == len(set(symbols))


def test_a_guessed_width_does_not_join_two_words():
    symbols, _, _ = parse_lists([b'["123456", "1", "2"]', b"[123456, 1, 2]"])
    assert symbols.tolist() == [123456, 1, 2] * 2


@pytest.mark.parametrize("text", ["null", "7", "[1.5]", "[1e19]", "[null]", "[[1]]", '[""]', '["1]', "[1, x]", "[", ""])
def test_a_malformed_list_is_a_fault_of_its_row_alone(text):
    symbols, offsets, faults = parse_lists([b"[1]", text.encode(), b"[2]"])
    assert (symbols.tolist(), offsets.tolist(), (faults >= 0).tolist()) == ([1, 2], [0, 1, 1, 2], [False, True, False])


@pytest.mark.parametrize("seed", SEEDS)
def test_the_scanner_finds_the_same_objects_wherever_blocks_end(seed):
    generator = random.Random(seed)
    records = [{"text": "".join(generator.choices('{}[]"\\\n,a', k=8)), "in": [{"a": [1]}]} for _ in range(6)]
    text = json.dumps(records[:4], indent=seed % 3 or None) + "\n" + "".join(map(json.dumps, records[4:]))
    scanner, edges, size = RecordScanner(), [], generator.randint(1, 40)
    for start in range(0, len(text), size):
        edges += [(start + offset, line) for offset, line in scanner.scan(text[start : start + size].encode())]
    pairs = zip(edges[::2], edges[1::2], strict=True)
    assert [(line, json.loads(text[start:end])) for (start, line), (end, _) in pairs] == naive.objects_in(text)


@pytest.mark.parametrize("seed", SEEDS)
def test_unknown_sizes_equal_their_twin(seed):
    keys, sizes = np.random.default_rng(seed).integers(0, [[8], [3]], (2, 25))
    assert fill_unknown_sizes(keys, sizes).tolist() == naive.known_sizes(keys.tolist(), sizes.tolist())

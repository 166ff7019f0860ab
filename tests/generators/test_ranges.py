"""No number in a recipe overflows, hangs or exhausts memory: each gives a valid trace or a clear error."""

import copy
import math
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from msgspec import inspect

import mrc
from mrc.generators.distribution import Distribution
from mrc.generators.generate import whole_table
from mrc.generators.keys import LONGEST_S
from mrc.generators.recipe import Recipe, parse_recipe
from mrc.options.tables import keys_of
from mrc.trace import from_table
from tests.generators.made import PLAIN, recipe

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ARRIVALS = {
    "rate": 1,
    "on_off": {"on": 50, "off": 10},
    "states": [{"level": 1, "stay": 30}, {"level": 3, "stay": 10}],
    "daily": {"swing": 0.5},
    "profile": {"step": 60, "levels": [1, 2]},
    "crowds": [{"at": 5, "times": 2}],
    "cohort": {"size": 2, "every": 20},
}
CHAT = PLAIN | {
    "kind": "conversations",
    "turns": 3,
    "pause_share": 0.5,
    "documents": {"count": 99, "tokens": 50},
    "subagents": {"share": 0.5, "message_tokens": 5, "reply_tokens": 5},
}
EVENTS = [
    {"kind": "prompt-update"},
    {"kind": "model-rollout", "model": "new"},
    {"kind": "index-switch"},
    *({"kind": kind, "depth_tokens": 3} for kind in ("timestamp", "nonce", "session-id")),
]
OBJECTS = {"name": "objects", "kind": "objects", "arrivals": ARRIVALS, "keys": 99}
OBJECTS |= {name: {"share": 0.1, "length": 3} for name in ("scans", "loops", "runs")}
MOE = {"name": "moe", "kind": "moe", "model": "granite-3.1-1b-a400m", "tokens": 2, "prompt_tokens": 2}
DECODE = {
    "name": "decode",
    "kind": "decode",
    "model": "smollm2-135m",
    "tokens": 2,
    "context_tokens": 99,
    "prefill": True,
}
#: Between them they have every table.
DOCUMENTS = {
    "conversations": {"duration": 60, "scale": {}, "workload": [CHAT], "event": EVENTS},
    "objects": {"requests": 50, "scale": {}, "workload": [OBJECTS]},
    "moe": {"scale": {}, "workload": [MOE]},
    "decode": {"scale": {}, "workload": [DECODE]},
}


def numeric_keys(table, section, path=()):
    """Each one's section, path and bounds."""
    for name, key in keys_of(section).items():
        if key.sections and name in table:
            for place, item in enumerate(table[name]) if key.is_list else [(None, table[name])]:
                yield from numeric_keys(item, key.section_of(item), (*path, name, place)[: None if key.is_list else -1])
        for kind in key.types:
            where = (*path, name, 0) if name == "levels" else (*path, name)
            if isinstance(kind, inspect.IntType | inspect.FloatType):
                yield section, where, (kind.ge, kind.le)
            elif isinstance(kind, inspect.CustomType):
                is_distribution = issubclass(kind.cls, Distribution)
                yield section, where, (kind.cls.least, kind.cls.most) if is_distribution else (0.001, LONGEST_S)


KEYS = [(kind, *found) for kind, document in DOCUMENTS.items() for found in numeric_keys(document, Recipe)]


def with_value(kind, path, value):
    document = copy.deepcopy(DOCUMENTS[kind])
    if path[0] in ("duration", "requests"):
        document = {name: item for name, item in document.items() if name not in ("duration", "requests")}
    reduce(getitem, path[:-1], document)[path[-1]] = value
    return document


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setenv("MRC_MAX_MEMORY", "20MB")
    monkeypatch.setattr("mrc.generators.arrivals._STAYS", 200)
    monkeypatch.setattr("mrc.generators.token_loop._DRAWS_AT_ONCE", 1000)
    monkeypatch.setattr("mrc.generators.conversations.BATCH_ROWS", 500)
    monkeypatch.setattr("mrc.generators.objects.BATCH_ROWS", 500)
    monkeypatch.setattr("mrc.generators.recipe._MOST_UNRECORDED_ROWS", 10**5)
    monkeypatch.setattr("mrc.generators.recipe._MOST_RATE_CHANGES", 10**6)


def test_every_table_is_tried():
    def sections(section):
        return {section}.union(
            *(sections(inner) for key in keys_of(section).values() for inner in key.sections.values())
        )

    assert {section for _, section, _, _ in KEYS} == sections(Recipe)


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_a_number_out_of_range_is_refused_by_name(kind):
    for _, _, path, _ in (key for key in KEYS if key[0] == kind):
        name = next(step for step in reversed(path) if isinstance(step, str))
        for value in (1e30, 10**30, -1e30, math.nan, math.inf, -math.inf):
            with pytest.raises(mrc.MrcError, match=rf"^mine.toml: .*\b{name}\b"):
                parse_recipe(with_value(kind, path, value), "mine.toml")


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_a_number_at_either_end_of_its_range_gives_a_valid_trace_or_a_clear_error(kind):
    cases = [(path, value) for each, _, path, bounds in KEYS if each == kind for value in (*bounds, 1e-30)]
    generated = 0
    for path, value in cases:
        try:
            table = whole_table(parse_recipe(with_value(kind, path, value), "mine.toml"), "mine.toml")
        except mrc.MrcError:
            continue
        # This checks each column's range.
        generated += len(from_table(table, f"{path} = {value}")) > 0
    assert generated > len(cases) / 3


def test_gaps_that_overflow_when_added_do_not_come_round_again(monkeypatch):
    monkeypatch.setenv("MRC_MAX_MEMORY", "1GB")
    assert len(mrc.synth(recipe(LONGEST_S, arrivals={"cohort": {"size": 1}}, turns=100_000, think=LONGEST_S))) == 1


@pytest.mark.parametrize(
    ("arrivals", "message"),
    [
        ({"rate": 1e-30, "profile": {"step": "1ms", "levels": [1, 2]}}, "the rate would change"),
        ({"cohort": {"size": 10**9}}, "Take a smaller cohort"),
        ({"rate": 10**9, "start": "30000d"}, "one instant"),
    ],
)
def test_arrivals_that_would_never_yield_a_row_are_refused(arrivals, message, monkeypatch):
    monkeypatch.setenv("MRC_MAX_MEMORY", "100kB")
    with pytest.raises(mrc.MrcError, match=message):
        mrc.synth(recipe(arrivals=arrivals), requests=10)


def test_whole_floats_and_numpys_numbers_are_read():
    document = {"requests": 1e1, "seed": np.int64(3), "workload": [PLAIN | {"tenants": 2.0, "edit": np.float32(0.5)}]}
    read = parse_recipe(document, "")
    assert (read.requests, read.seed, read.workloads[0].tenants, read.workloads[0].edit) == (10, 3, 2, 0.5)

"""Small trace files, and comparing results."""

import pytest

from mrc.trace import write_trace
from tests.naive.steps import object_trace, prefix_trace, random_accesses, random_requests


def saved(trace, folder):
    write_trace(trace, folder / "trace.parquet")
    return folder / "trace.parquet"


def requests_file(folder, seed=0, count=150):
    return saved(prefix_trace(random_requests(seed, count)), folder)


def accesses_file(folder, seed=0, count=300, without=(), **shape):
    rows = random_accesses(seed, count, **shape)
    return saved(object_trace([{name: row[name] for name in row if name not in without} for row in rows]), folder)


def assert_same(found, expected, where="result"):
    """Integers and text exactly. Floats are sums, whose order differs."""
    if isinstance(expected, dict):
        assert list(found) == list(expected), where
        for name in expected:
            assert_same(found[name], expected[name], f"{where}.{name}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, (own, other) in enumerate(zip(found, expected, strict=True)):
            assert_same(own, other, f"{where}[{index}]")
    else:
        assert found == (pytest.approx(expected, rel=1e-9, abs=1e-15) if isinstance(expected, float) else expected), (
            where
        )

"""Every release must read the files that the first one wrote. Never rewrite them; add files for a new format version.

They have every column of format version 1. Their counts agree with the plain twins in tests/naive.
"""

import json
from pathlib import Path

import pytest

import mrc
from mrc.trace import read_trace

FOLDER = Path(__file__).parent / "first_release"


@pytest.mark.parametrize("kind", ["prefix", "object"])
def test_a_trace_of_the_first_release_gives_the_same_counts(kind):
    file, expected = FOLDER / f"{kind}.parquet", json.loads((FOLDER / "counts.json").read_text())[kind]
    assert set(expected["columns"]) <= set(read_trace(file).table.column_names)
    result = mrc.analyze(file, policy=list(expected["hits"]), sizes=expected["sizes"])
    assert {field: result["trace"][field] for field in expected["trace"]} == expected["trace"]
    assert [row["hits"] for row in result["curves"]] == [hits for own in expected["hits"].values() for hits in own]
    assert {row["total"] for row in result["curves"]} == {expected["total"]}
    assert "A caveat that the file carries." in result.warnings

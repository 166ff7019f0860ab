import json

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mrc
from mrc import MrcError
from mrc.trace import ObjectTrace, PrefixTrace, Provenance, from_table, read_trace, write_trace
from mrc.trace.caveats import NO_COMMON_CLOCK, ONE_AT_A_TIME, SALTED, UNCLASSIFIED
from mrc.trace.schema import FORMAT_VERSION, METADATA_KEY, OBJECT_SCHEMA, PREFIX_SCHEMA
from mrc.trace.transform import run_at_once
from mrc.warnings import ResultWarning
from tests.conftest import ROOT
from tests.naive.policies.registry import replay
from tests.naive.steps import object_trace, prefix_trace, random_accesses, random_requests, request_steps

REQUESTS = random_requests(1)


@pytest.fixture
def stored(tmp_path):
    write_trace(prefix_trace(REQUESTS), tmp_path / "t.parquet")
    return tmp_path / "t.parquet"


@pytest.mark.parametrize("trace", [prefix_trace(REQUESTS), object_trace(random_accesses(1))], ids=["prefix", "object"])
def test_a_round_trip_keeps_rows_types_and_provenance(tmp_path, trace):
    provenance = Provenance("made", estimated=True, warnings=("Take care.",))
    trace = trace.build(trace.table.append_column("mine", pa.array(range(len(trace)))), provenance, "it")
    write_trace(trace, tmp_path / "t.parquet")
    again = read_trace(tmp_path / "t.parquet")
    assert (again.kind, again.provenance) == (trace.kind, provenance)
    assert again.table.to_pylist() == trace.table.to_pylist()
    assert again.table.schema.types == trace.table.schema.types


def test_codes_are_stored_beside_the_texts_that_the_first_release_reads(tmp_path):
    warnings = (ResultWarning("mine", "Empty files are fine."), "Broken records skipped by me.")
    write_trace(from_keys(Provenance(warnings=warnings)), tmp_path / "t.parquet")
    header = json.loads(pq.read_schema(tmp_path / "t.parquet").metadata[METADATA_KEY])
    assert (header["format_version"], header["provenance"]) == (1, {"warnings": list(warnings)})
    again = read_trace(tmp_path / "t.parquet").provenance.warnings
    assert (again, [warning.code for warning in again]) == (warnings, ["mine", UNCLASSIFIED])


def from_keys(provenance):
    return ObjectTrace.build(pa.table({"key": [1]}), provenance, "it")


def test_those_warnings_of_the_first_release_that_mrc_acts_on_get_their_codes():
    expected = json.loads((ROOT / "tests/release/0.1.0/files/warnings.json").read_text())
    header = {"format_version": 1, "kind": "object", "provenance": {"warnings": list(expected)}}
    trace = from_table(pa.table({"key": [1]}, metadata={METADATA_KEY: json.dumps(header)}), "it")
    acted_on = {NO_COMMON_CLOCK.code, ONE_AT_A_TIME.code, SALTED, "lengths-only"}
    assert acted_on <= set(expected.values())
    assert {str(warning): warning.code for warning in trace.provenance.warnings} == {
        text: code if code in acted_on else UNCLASSIFIED for text, code in expected.items()
    }


def test_concurrency_lifts_a_warning_by_its_code_and_not_its_text():
    warnings = (ResultWarning(NO_COMMON_CLOCK.code, "Reworded."), ResultWarning("mine", NO_COMMON_CLOCK))
    table = pa.table({"input_tokens": [1], "conversation": [0], "path": [path((0, 1))]})
    trace = run_at_once(PrefixTrace.build(table, Provenance(warnings=warnings), "it"), 2)
    assert [warning.code for warning in trace.provenance.warnings] == ["mine"]


@pytest.mark.parametrize("keys", [[-(2**63), 2**63 - 1], [2**64 - 1, 5], ["007", "7"]])
def test_keys_keep_their_values(tmp_path, keys):
    column = pa.array(keys, pa.uint64() if keys[0] == 2**64 - 1 else None)
    write_trace(ObjectTrace.build(pa.table({"key": column}), Provenance(), "it"), tmp_path / "t.parquet")
    assert read_trace(tmp_path / "t.parquet").table["key"].to_pylist() == keys


def test_a_file_filtered_with_polars_counts_as_its_rows_do_and_says_what_was_assumed(stored):
    pl.read_parquet(stored).filter(pl.int_range(pl.len()) % 3 > 0).write_parquet(stored)
    result = mrc.analyze(stored, policy="lru", sizes=9, block_size=2)
    steps = request_steps([row for row in REQUESTS if row["index"] % 3], 2)
    assert result["curves"][0]["hits"] == sum(replay([("lru", None, {})], steps, 9)[1]) > 0
    assert any("no mrc metadata" in warning for warning in result.warnings)


def test_rows_are_put_in_time_order_and_ties_keep_theirs():
    trace = from_table(pa.table({"key": [1, 2, 3, 4], "time_s": [5, 0, 5, 0]}), "it")
    assert trace.table["key"].to_pylist() == [2, 4, 1, 3]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (json.dumps({"format_version": FORMAT_VERSION + 1}), "format version 2.*Upgrade mrc"),
        ("{", "metadata is damaged"),
    ],
)
def test_a_newer_or_damaged_header_is_refused(stored, metadata, message):
    pq.write_table(pq.read_table(stored).replace_schema_metadata({METADATA_KEY: metadata}), stored)
    with pytest.raises(MrcError, match=rf"t\.parquet.*{message}"):
        mrc.analyze(stored)


def test_a_cut_file_is_refused(stored):
    stored.write_bytes(stored.read_bytes()[:-100])
    with pytest.raises(MrcError, match="cut short"):
        read_trace(stored)


def path(*entries):
    return [{"chain": chain, "tokens": tokens} for chain, tokens in entries]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"key": pa.array([], pa.int64())}, "no rows"),
        ({"key": [1, None]}, "row 2: key is missing"),
        ({"key": [1, 2], "size_bytes": [1, -1]}, "row 2: size_bytes is negative"),
        ({"key": [1, 2], "time_s": [0, float("nan")]}, "row 2: time_s is not a finite number"),
        ({"key": [1, 2], "time_s": [0, None]}, "row 2: time_s is missing"),
        ({"input_tokens": ["many"], "path": [path((0, 1))]}, "column 'input_tokens' is string"),
        ({"input_tokens": [1, 1], "path": [path((0, 1)), path((0, -1))]}, "row 2: a path entry"),
        ({"input_tokens": [9, 9], "path": [path((0, 4), (1, 5)), path((1, 9))]}, "chain 1 starts at another place"),
    ],
)
def test_a_table_that_breaks_the_schema_is_refused_with_the_row(columns, message):
    with pytest.raises(MrcError, match=message):
        mrc.analyze(from_table(pa.table(columns), "it"))


def test_every_column_is_documented():
    page = (ROOT / "docs/traces.md").read_text()
    assert [name for name in PREFIX_SCHEMA.names + OBJECT_SCHEMA.names if f"`{name}`" not in page] == []

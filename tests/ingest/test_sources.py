"""Many files, compression, archives, and the limits on them."""

import bz2
import gzip
import io
import lzma
import pickle
import random
import subprocess
import sys
import tarfile
import zipfile
from contextlib import nullcontext

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mrc
from mrc import MrcError
from mrc.files import atomic_output
from mrc.ingest import FORMATS, input_paths
from mrc.ingest.files.sources import zstd
from mrc.ingest.job import IncompletePromptsError
from mrc.trace.caveats import SALTED
from tests.conftest import ROOT
from tests.ingest.logs import codes, column, hashed, jsonl, read, reused, warned

EARLY, LATE = jsonl([hashed(0, [4, 5, 6]), hashed(2000, [4, 7])]), jsonl([hashed(1000, [4, 5, 8])])
PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def long_log():
    generator = random.Random(0)
    return jsonl(hashed(at, [generator.getrandbits(60) for _ in range(9)]) for at in range(2000)).encode()


@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
def test_compression_is_told_by_content_and_may_have_several_members(write, pack):
    trace = read(write(pack(EARLY.encode()) + pack(LATE.encode())))
    assert (column(trace, "time_s"), reused(trace)) == ([0, 1, 2], [0, 1024, 512])


@pytest.mark.parametrize("archive", [tar, zipped, lambda files: zstd.compress(tar(files))])
def test_archives_are_read_without_touching_the_disk(write, tmp_path, archive):
    files = {
        "../a.jsonl.gz": gzip.compress(EARLY.encode()),
        "b": LATE.encode(),
        "LICENSE": b"Some text",
        "x/._b": b"\0",
    }
    path = write(archive(files), "in/all")
    assert reused(read(path)) == [0, 1024, 512]
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


def test_folders_patterns_and_lists_give_one_trace_in_time_order(write, tmp_path):
    paths = [write(EARLY, "logs/a.jsonl"), write(LATE, "logs/deep/b.jsonl"), write("", "logs/new.jsonl")]
    write("About these logs", "logs/README.md")
    for inputs in (tmp_path / "logs", str(tmp_path / "**/*.jsonl"), paths, [*paths, paths[0]]):
        trace = read(inputs)
        assert reused(trace) == [0, 1024, 512]
        assert warned(trace, "Empty files skipped: 1")
        assert sorted(input_paths(inputs)) == sorted(paths)


def test_rotated_logs_without_times_are_read_oldest_first(write, tmp_path):
    files = {
        "keys.log": b"7\n8\n",
        "keys.log.10.gz": gzip.compress(b"1\n2\n"),
        "keys.log.1": b"5\n6\n",
        "keys.log.2": b"3\n4\n",
    }
    for name, data in files.items():
        write(data, f"logs/{name}")
    assert column(read(tmp_path / "logs"), "key") == column(read(write(tar(files))), "key") == list(range(1, 9))


def test_standard_input(run, tmp_path):
    run("convert", "-", "-o", tmp_path / "t.parquet", stdin=gzip.compress((EARLY + LATE).encode()))
    assert reused(read(tmp_path / "t.parquet")) == [0, 1024, 512]


def test_ids_can_be_local_to_each_file(write):
    paths = [write(jsonl([hashed(0, [0, 1, 2])]), name) for name in "ab"]
    assert warned(read(paths), "--ids local")
    assert (reused(read(paths)), reused(read(paths, ids="local"))) == ([0, 1124], [0, 0])


def test_traces_converted_apart_share_nothing(write, tmp_path):
    log = write(jsonl([hashed(0, [4, 5], session_id="s"), hashed(2000, [4, 7], session_id="s")]))
    parts = [mrc.convert(log, tmp_path / name).output for name in ("a.parquet", "b.parquet")]
    trace = read([*parts, log])
    assert reused(trace) == [0, 0, 0, 512, 512, 512]
    assert column(trace, "conversation") == [0, 1, 2, 0, 1, 2]
    assert warned(trace, "sharing between them is lost")


def test_object_traces_keep_their_keys_and_not_their_steps(write):
    trace = read([write("step,key\n0,5\n0,6\n", "a"), write("step,key\n0,5\n1,x\n", "b")])
    assert (column(trace, "key"), column(trace, "step")) == (["5", "6", "5", "x"], [0, 0, 1, 2])


def test_tables_in_memory_and_files_without_metadata(write, tmp_path):
    trace = read(write(EARLY + LATE))
    pl.from_arrow(trace.table).write_parquet(tmp_path / "bare.parquet")
    for item in (trace, trace.table, pl.from_arrow(trace.table), tmp_path / "bare.parquet"):
        assert reused(read(item)) == [0, 1024, 512]
    assert column(read(pl.DataFrame({"url": ["a", "b", "a"]}), column={"key": "url"}), "key") == ["a", "b", "a"]
    with pytest.raises(MrcError, match="not int"):
        read(3)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("key\n1\n", "holds keys and .* holds LLM requests"),
        ('{"input_length": 600, "hash_ids": [1, 2]}\n', "has no time, but"),
    ],
)
def test_inputs_that_cannot_be_one_trace(write, other, message):
    with pytest.raises(MrcError, match=message):
        read([write(EARLY, "a"), write(other, "b")])


def test_clocks_with_different_zeros_are_noticed(write):
    assert warned(read([write(EARLY, "a"), write(jsonl([hashed(1772619302500, [9, 9])]), "b")]), "gap of over a year")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "the file is empty"),
        (b" \n\n", "the file is empty"),
        (gzip.compress(b""), "the file is empty"),
        (b"[]", "no requests or accesses"),
        (b"time,key,size\n", "no requests or accesses"),
        (bytes(4800), "binary"),
        (random.Random(1).randbytes(4800), "binary"),
        (pickle.dumps({"requests": list(range(99))}), "pickle"),
        (b"Dear reader,\nthis is no trace at all.\n", "line 1: unknown format"),
        (b"hello\n", "unknown format"),
        (b'{"a": 1, "b": 2}\n', "unknown format, with the fields a, b"),
        (b"id,name\n1,x\n2,y\n", "--column key="),
        (b"PAR1 and then nothing", "Parquet file is truncated"),
        (EARLY[:30].encode(), "line 1: not valid JSON"),
        (b'[{"input_length": 5, "hash_ids": [1]},\n{"input_le', "line 2: the JSON is truncated"),
        (b'[{"input_length": 5, "hash_ids": [1]}', "the JSON is truncated"),
        (b'[{"input_length": 5, "hash_ids": [1]},\n7]', "line 2: expected a JSON object"),
        (b'{"hash_ids": ' + b"[" * 100_000 + b"]" * 100_000 + b"}\n", "line 1: the record is nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_no_trace_exit_2_and_write_nothing(run, write, tmp_path, data, message):
    path = write(data, "input.trace")
    stderr = run("convert", path, "-o", tmp_path / "t.parquet", status=2).stderr
    assert message in stderr
    assert str(path) in stderr
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("pack", [*PACKERS.values(), lambda data: tar({"a": data}), lambda data: zipped({"a": data})])
def test_truncated_containers_are_refused(write, pack):
    packed = pack(long_log())
    with pytest.raises(MrcError, match="truncated or damaged"):
        read(write(packed[: len(packed) * 9 // 10]))


def test_a_tar_cut_between_members_is_refused(write):
    with pytest.raises(MrcError, match="truncated or damaged"):
        read(write(tar({"a": EARLY.encode(), "b": LATE.encode()})[:1024]))


def test_skip_bad_keeps_what_came_before_the_damage(write):
    trace = read([write(gzip.compress(long_log())[:-500], "a"), write(b"some notes here\n", "b")], skip_bad=True)
    assert 1900 < len(trace) < 2000
    assert warned(trace, "damaged files skipped, in whole or from the fault on: 2")


def test_limits_on_unpacked_size_nesting_and_line_length(write, monkeypatch):
    monkeypatch.setattr("mrc.ingest.files.sources.UNPACKED_FREE_BYTES", 1 << 20)
    monkeypatch.setattr("mrc.ingest.files.sources.RECORD_BYTES", 1 << 20)
    swollen = write(zstd.compress(EARLY.encode() + (b" " * 4095 + b"\n") * 2048))
    with pytest.raises(MrcError, match="--max-unpacked"):
        read(swollen)
    assert len(read(swollen, max_unpacked="9MiB")) == 2
    nested = EARLY.encode()
    for _ in range(7):
        nested = gzip.compress(nested)
    with pytest.raises(MrcError, match="nested more than 6 deep"):
        read(write(nested))
    for start in (EARLY, '[\n{"a": 1},\n'):
        with pytest.raises(MrcError, match="line 3: the line or record is longer than the limit"):
            read(write(start + '{"text": "' + "x" * (3 << 20)), format="mooncake", skip_bad=True)


def test_missing_inputs_and_unknown_options(tmp_path, write):
    for inputs, message in (
        (tmp_path / "x", "no such file"),
        (f"{tmp_path}/*.x", "no file matches"),
        (tmp_path, "no logs"),
    ):
        with pytest.raises(MrcError, match=message):
            read(inputs)
    for options, message in (
        ({"format": "moonkake"}, "Did you mean 'mooncake'"),
        ({"column": "kee=x"}, "Did you mean 'key'"),
        ({"column": "key"}, "FIELD=NAME"),
        ({"column": "tenant=team"}, "no such column"),
        ({"concurrency": 0}, "whole number from 1"),
        ({"public_prefix": "system"}, "--isolate"),
    ):
        with pytest.raises(MrcError, match=message):
            read(write(EARLY), **options)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("data", [b'one two\nthree four five\n"\n', b'{"a": [1]}\n', bytes(range(1, 256))])
def test_a_wrongly_stated_format_is_an_error_not_a_crash(write, name, data):
    with pytest.raises(MrcError):
        read(write(data), format=name)


def test_reading_a_converted_trace_loads_no_compiler(write, tmp_path):
    output = mrc.convert(write(EARLY), tmp_path / "t.parquet").output
    script = "import sys, mrc.ingest; mrc.ingest.load(sys.argv[1]); print({'numba', 'polars'} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", script, output], capture_output=True, cwd=ROOT).stdout.strip() == b"set()"
    )


def test_key_tables_in_parquet(tmp_path):
    table = pa.table(
        {"Timestamp": pa.array([2000, 1000], pa.timestamp("ms")), "obj_id": [2**63 - 1, -4], "Size": [7.0, 8.0]}
    )
    pq.write_table(table, tmp_path / "t")
    assert read(tmp_path / "t").table.to_pydict() == {"time_s": [1, 2], "key": [-4, 2**63 - 1], "size_bytes": [8, 7]}


@pytest.mark.parametrize("older", [("a.log.2.gz", "a.log.1"), ("a.log.2026-03-04_09", "a.log.2026-03-04_10")])
def test_rotated_logs_as_a_shell_lists_them(write, older):
    paths = [write(f"key\n{age}\n", name) for age, name in enumerate([*older, "a.log"])]
    assert column(read(sorted(paths)), "key") == [0, 1, 2]


def test_a_log_beside_its_own_compressed_copy_is_noticed(write):
    text = jsonl(hashed(time_ms, [time_ms]) for time_ms in range(30))
    assert warned(read([write(text), write(gzip.compress(text.encode()), "log.gz")]), "if they are copies: 1")


@pytest.mark.parametrize(
    ("text", "stated", "nearest"),
    [
        ("key,team_id\n1,a\n", "tenant=teem_id", "team_id"),
        # The name occurs in the text, though no field has it.
        (jsonl([hashed(0, [1], squad_id="a")]), "tenant=squad", "squad_id"),
        ("Received request a: prompt: 'x', params: P(), lora_request: None.\n", "time=time_z", "time_s"),
    ],
    ids=["table", "json", "server log"],
)
def test_a_column_that_matches_nothing_is_refused_with_the_nearest(write, text, stated, nearest):
    with pytest.raises(MrcError, match=f"no such column.*Did you mean '{nearest}'"):
        read(write(text), column=stated)


@pytest.mark.parametrize("label", ["tenant", "model"])
def test_a_filter_that_matches_nothing_is_refused_with_the_nearest_of_many(write, tmp_path, label):
    path = write(jsonl(hashed(0, [1], **{label: name}) for name in [*map(str, range(50)), "acme"]))
    with pytest.raises(MrcError, match="Did you mean 'acme'"):
        mrc.convert(path, tmp_path / "t.parquet", **{label: "acne"})


@pytest.mark.parametrize(("field", "code"), [("cache_salt", SALTED), ("lora", "key-spaces")])
def test_salts_have_a_code_apart_from_other_key_spaces(write, field, code):
    assert codes(read(write(jsonl(hashed(0, [1, 2], **{field: name}) for name in "ab")))) == [code]


def test_a_refusal_says_whether_lengths_can_still_be_read(write):
    event = {
        "schema": "dynamo.v1",
        "event_type": "request_end",
        "event_time_unix_ms": 1,
        "request": {"input_tokens": 5},
    }
    with pytest.raises(IncompletePromptsError) as raised:
        read(write(jsonl([event])))
    assert raised.value.lengths_only_reason.endswith("DYN_REQUEST_TRACE=1.")
    with pytest.raises(IncompletePromptsError) as raised:
        read(write("INFO vLLM API server version 0.11\n"))
    assert raised.value.lengths_only_reason is None


def test_progress_counts_the_stored_bytes_of_all_files(write, monkeypatch):
    totals, done = [], []
    monkeypatch.setattr("mrc.progress.task", lambda _, total: totals.append(total) or nullcontext(done.append))
    paths = [write(gzip.compress(EARLY.encode()), "a"), write(LATE, "b")]
    read(paths)
    first, second = (path.stat().st_size for path in paths)
    assert (totals, sorted(set(done))) == ([first + second], [first, first + second])


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_leaves_the_old_output_and_no_scratch_file(write, tmp_path, interrupt):
    output = write("old")
    with pytest.raises(interrupt), atomic_output(output) as scratch:
        scratch.write_text("new")
        raise interrupt
    assert (list(tmp_path.iterdir()), output.read_text()) == ([output], "old")

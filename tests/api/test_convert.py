import gzip
import json
import random

import numpy as np
import pytest

import mrc
from mrc import MrcError
from mrc.trace.export import ORACLE_GENERAL
from tests.ingest.logs import column, jsonl, read, reused
from tests.naive.ingest import common_prefix, longest_earlier_prefixes

START_S = 1772619300
SYSTEM = list(range(32))


def chats(count=40, names_conversations=True):
    """Three turns each, ten seconds apart, behind one system prompt."""
    records = []
    for chat in range(count):
        own = range(1000 * (chat + 1), 1000 * (chat + 2))
        labels = {"tenant": "ab"[chat % 2], "model": "m", "session_id": chat if names_conversations else None}
        for turn in range(3):
            ids = [*SYSTEM, *own[: 32 * (turn + 1)]]
            records.append({"time": START_S + chat + 10 * turn, "input_ids": ids, "cached_tokens": 1} | labels)
    return records


@pytest.fixture
def convert(tmp_path):
    def run(records, output="out.parquet", **options):
        (tmp_path / "log").write_text(records if isinstance(records, str) else jsonl(records))
        result = mrc.convert(tmp_path / "log", tmp_path / output, **options)
        return read(result.output) if output.endswith(".parquet") else result.output

    return run


def test_the_command_prints_one_document_and_warns_apart(run, tmp_path):
    (tmp_path / "log").write_text(jsonl(chats(2)) + '{"time": ')
    result = run("convert", tmp_path / "log", "-o", tmp_path / "t.parquet", "--json", "--tenant", "a", "--end", "15s")
    facts = json.loads(result.stdout)["trace"]
    assert [facts[name] for name in ("format", "requests", "input_tokens", "cached_tokens")] == ["tokens", 2, 160, 2]
    assert "cut off" in result.stderr
    assert "6 requests, 576 input tokens" in run("convert", tmp_path / "log", "-o", tmp_path / "t.parquet").stdout


def test_an_input_is_never_overwritten(run, tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_text(jsonl(chats(1)))
    for source in (log, tmp_path):
        assert "overwrite the input" in run("convert", source, "-o", log, status=2).stderr
    assert log.read_text() == jsonl(chats(1))


def test_windows_and_filters(convert):
    for edges in ({"start": "10s", "end": 20}, {"start": "2026-03-04T10:15:10", "end": "2026-03-04T11:15:20+01:00"}):
        assert [time_s - START_S for time_s in column(convert(chats(2), **edges), "time_s")] == [10, 11]
    assert set(column(convert(chats(), tenant="b", model=["m"]), "tenant")) == {"b"}


@pytest.mark.parametrize("is_named", [True, False])
def test_a_sample_keeps_whole_conversations(convert, is_named):
    trace = convert(chats(names_conversations=is_named), sample="25%")
    counts = np.unique(column(trace, "input_tokens"), return_counts=True)[1]
    assert len(set(counts)) == 1
    assert counts[0] in ((10,) if is_named else (10, 11))
    assert trace.table.equals(convert(chats(names_conversations=is_named), sample=0.25).table)
    assert not trace.table.equals(convert(chats(names_conversations=is_named), sample=0.25, seed=1).table)


@pytest.mark.parametrize("factor", [2.5, 4])
def test_copies_share_the_system_prompt_and_nothing_else(convert, factor):
    trace = convert(chats(), scale=factor)
    conversations = int(40 * factor)
    assert (len(trace), len(set(column(trace, "conversation")))) == (3 * conversations, conversations)
    assert sorted(reused(trace)) == [0] + [32] * (conversations - 1) + [64] * conversations + [96] * conversations
    for conversation in range(conversations):
        times = np.array(column(trace, "time_s"))[np.array(column(trace, "conversation")) == conversation]
        assert np.diff(times) == pytest.approx([10, 10])
    assert not trace.has("cached_tokens")


def test_concurrency_starts_a_conversation_when_another_ends(convert):
    trace = convert(chats(5), concurrency=2)
    starts = {}
    for conversation, time_s in zip(column(trace, "conversation"), column(trace, "time_s"), strict=True):
        starts.setdefault(conversation, time_s)
    assert starts == {0: 0, 1: 0, 2: 20, 3: 20, 4: 40}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("public", [None, 3])
def test_isolation_equals_its_definition(convert, seed, public):
    generator = random.Random(seed)
    prompts = [generator.choices([1, 1, 1, 2], k=generator.randint(0, 9)) for _ in range(40)]
    tenants = generator.choices(["a", "b", None], k=40)
    records = [{"input_ids": ids, "tenant": tenant} for ids, tenant in zip(prompts, tenants, strict=True)]

    def shared(one, other):
        return min(common_prefix(prompts[one], prompts[other]), 99 if tenants[one] == tenants[other] else public or 0)

    expected = [max((shared(row, earlier) for earlier in range(row)), default=0) for row in range(40)]
    assert reused(convert(records, isolate="tenant", public_prefix=public)) == expected
    assert reused(convert(records)) == longest_earlier_prefixes(prompts)


def test_isolation_can_share_the_system_prompt_alone(convert):
    messages = [{"role": "system", "content": "Rules. " * 50}, {"role": "user", "content": "The same question. " * 50}]
    records = [{"user": user, "messages": messages} for user in "aba"]
    trace = convert(records, isolate="tenant", public_prefix="system")
    assert reused(trace) == [0, column(trace, "system_tokens")[0], column(trace, "input_tokens")[0]]
    assert column(convert("key,tenant\nx,a\nx,b\nx,a\n", isolate="tenant"), "key") == [0, 1, 0]


def test_mooncake_export_replays_the_same(convert):
    records = [record | {"input_ids": record["input_ids"][:-5], "output_ids": [7] * 40} for record in chats()]
    exported = convert(records, "out.jsonl.gz", export_block_size=16)
    first = json.loads(gzip.decompress(exported.read_bytes()).splitlines()[0])
    assert first | {"hash_ids": len(first["hash_ids"])} == {
        "timestamp": 0,
        "input_length": 59,
        "output_length": 40,
        "hash_ids": 4,
    }
    again, original = read(exported), convert(records)
    assert reused(again) == [tokens // 16 * 16 for tokens in reused(original)]
    assert column(again, "time_s") == [time_s - START_S for time_s in column(original, "time_s")]


def test_oracle_general_export(convert):
    exported = convert("time,key,size\n5,9,100\n6,4,20\n7,9,100\n", "out.oracleGeneral.bin")
    assert np.fromfile(exported, ORACLE_GENERAL).tolist() == [(5, 9, 100, 3), (6, 4, 20, -1), (7, 9, 100, -1)]
    prompts = [{"input_ids": ids} for ids in ([1, 2, 3, 4, 5], [1, 2, 6, 7])]
    blocks = np.fromfile(convert(prompts, "blocks", to="oraclegeneral", export_block_size=2), ORACLE_GENERAL)
    assert (blocks["next"].tolist(), set(blocks["size_bytes"]), len(set(blocks["key"]))) == ([-1, 4, -1, -1], {2}, 3)


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        (chats(2), {"tenant": "c"}, "Known: (a, b|b, a)"),
        (chats(2), {"start": "1h"}, "leaves no requests"),
        (chats(2), {"start": "yesterday"}, "neither a duration"),
        (chats(2), {"sample": "10"}, "not a share"),
        (chats(2), {"scale": -1}, "must be a number from"),
        (chats(2), {"scale": 1e9}, "would make more than"),
        (chats(2), {"to": "csv"}, "unknown output format"),
        (chats(2), {"export_block_size": 16}, "goes with --to"),
        (chats(2), {"isolate": "tenant", "public_prefix": "system"}, "does not show where system prompts end"),
        (chats(2, names_conversations=False), {"concurrency": 2}, "needs conversations"),
        ("1\n2\n", {"isolate": "tenant"}, "--column tenant=NAME"),
        ("1\n2\n", {"end": "1s"}, "need times"),
        ("1\n2\n", {"scale": 2}, "has keys"),
        ("1\n2\n", {"to": "mooncake"}, "has keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_usage_writes_nothing(convert, tmp_path, records, options, message):
    with pytest.raises(MrcError, match=message):
        convert(records, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["log"]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl.xz", "out.parquet.gz"])
def test_an_output_name_that_promises_another_kind_of_file(convert, name):
    with pytest.raises(MrcError, match="Parquet"):
        convert(chats(2), name)


def test_the_model_of_expert_routing_is_refused_with_the_catalogs_nearest(tmp_path):
    np.save(tmp_path / "routing.npy", np.tile(np.arange(8), (3, 16, 1)))
    with pytest.raises(mrc.MrcError, match="Did you mean 'olmoe-1b-7b'"):
        mrc.convert(tmp_path / "routing.npy", tmp_path / "t.parquet", model="olmoe-1b-7")

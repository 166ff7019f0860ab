"""A recording shows the sharing that a log of the same calls with their text does."""

import json
import random
from pathlib import Path

import pytest

import mrc
from mrc.recording.hashing import Hasher
from tests.ingest.logs import codes, column, jsonl, read, reused
from tests.naive.prefixes import prefix_hashes
from tests.recording.scenes import recorded, words
from tests.recording.servers import APIS, answer, as_stream, body_of

START_S = 1_790_000_000
#: A piece of text, and the markers of a turn.
SLACK_TOKENS = 24


@pytest.fixture
def both(tmp_path):
    """The files of some (request, response) pairs: recorded, and with their text."""

    def write(calls):
        timed = [(START_S + 10 * at, *call) for at, call in enumerate(calls)]
        (tmp_path / "hashed.jsonl").write_text(jsonl([row for call in timed for row in recorded(*call)]))
        names = "timestamp", "request", "response"
        texts = [(at, sent, got.decode() if isinstance(got, bytes) else got) for at, sent, got in timed]
        (tmp_path / "text.jsonl").write_text(jsonl([dict(zip(names, call, strict=True)) for call in texts]))
        return tmp_path / "hashed.jsonl", tmp_path / "text.jsonl"

    return write


def conversations(api, seed, system=lambda number: words(400, 0), count=5, steps=40):
    """They go on, and now and then a turn is edited."""
    rng, histories = random.Random(seed), [[] for _ in range(count)]
    for step in range(steps):
        turns = histories[number := rng.randrange(count)]
        del turns[len(turns) - 2 * (rng.random() < 0.2) :]
        turns.append(words(rng.randrange(1, 150), rng.random()))
        request = body_of(api, turns, system(step), session_id=str(number))
        turns.append(words(rng.randrange(1, 150), rng.random()))
        whole, events = answer(api, turns[-1], len(system(step) + "".join(turns[:-1])) // 4, 0)
        yield request, b"".join([b": waiting\n\n", *as_stream(events)]) if step % 2 else whole


@pytest.mark.parametrize("seed", range(10))
def test_hashes_equal_the_naive_ones(seed):
    rng = random.Random(seed)
    key, parts = rng.randbytes(32), [rng.randbytes(rng.choice([0, 1, 63, 64, 65, 300])) for _ in range(seed % 5)]
    assert Hasher(key).prefixes(parts) == prefix_hashes(key, parts)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("seed", range(2))
def test_sharing_is_that_of_the_text(both, api, seed):
    hashed, text = map(read, both(conversations(api, seed)))
    assert codes(hashed) == ["sharing-from-text"] and hashed.provenance.format == "mrc-record"
    for name in ("input_tokens", "output_tokens", "time_s"):
        assert column(hashed, name) == column(text, name)
    assert reused(hashed) == pytest.approx(reused(text), abs=SLACK_TOKENS)


def test_token_ids_share_in_whole_pieces_and_need_no_usage(both):
    ids = list(range(1000, 1300))
    calls = [({"prompt": ids[:100]}, {"choices": [{"token_ids": ids[100:200]}]}), ({"prompt": [ids, ids[:70]]}, {})]
    trace = read(both(calls)[0])
    assert (column(trace, "input_tokens"), reused(trace)) == ([100, 300, 70], [0, 192, 64])


@pytest.mark.parametrize("link", ["previous_response_id", "conversation"])
def test_a_history_that_the_server_keeps_is_followed_across_files(tmp_path, link):
    for turn in range(4):
        earlier = {link: "conv_1"} if link == "conversation" else {link: f"resp_{turn - 1}"} if turn else {}
        request = body_of("responses", [words(100, turn)], words(100, "rules"), **earlier)
        response = answer("responses", words(100, -1 - turn), 200 + 200 * turn, 0, f"resp_{turn}")[0]
        (tmp_path / f"{9 - turn}.jsonl").write_text(jsonl(recorded(START_S + turn, request, response)))
    assert reused(read(tmp_path)) == pytest.approx([0, 300, 500, 700], abs=10)


def test_cache_marks_give_the_bill_of_the_text(both):
    def marked(text, **more):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral", **more}}]

    calls = []
    for request, response in conversations("messages", 0, lambda _: words(2000, 0)):
        request["messages"][-1]["content"] = marked(request["messages"][-1]["content"])
        calls.append((request | {"system": marked(request["system"], ttl="1h")}, response))
    files = both(calls)
    marks = [[mark for row in column(read(file), "breakpoints") for mark in row] for file in files]
    assert len(marks[0]) == 80
    for hashed, text in zip(*marks, strict=True):
        assert hashed == text | {"tokens": pytest.approx(text["tokens"], abs=8)}
    hashed, text = ([row["usd"] for row in mrc.bill(file, model="claude-sonnet-4-5")["scenarios"]] for file in files)
    assert hashed == pytest.approx(text, rel=0.02)


def test_salts_and_keys_keep_prompts_apart(tmp_path):
    request, response = body_of("messages", [words(300, 0)]), answer("messages", "Yes.", 300, 0)[0]
    rows = [row for salt in "aba" for row in recorded(START_S, request | {"cache_salt": salt}, response)]
    rows += recorded(START_S, request | {"cache_salt": "a"}, response, key=b"another")
    (tmp_path / "log.jsonl").write_text(jsonl(rows))
    trace = read(tmp_path / "log.jsonl")
    assert reused(trace) == [0, 0, 300, 0] and {"several-keys", "salted-key-spaces"} <= {*codes(trace)}


@pytest.mark.parametrize("has_sessions", [True, False])
def test_a_volatile_system_prompt_is_found_without_its_text(both, has_sessions):
    calls = conversations("messages", 0, lambda step: f"{words(100, 0)} At {step:04}. {words(900, 1)}", 12, 80)
    hashed, text = both((request | {"session_id": request["session_id"] * has_sessions}, got) for request, got in calls)
    top = mrc.diagnose(hashed)["findings"][0]
    assert top["kind"] == "volatile-prefix" and 60 < top["depth_tokens"] < 130
    if has_sessions:
        assert top["tokens_lost"] == pytest.approx(mrc.diagnose(text)["findings"][0]["tokens_lost"], rel=0.1)


def test_system_prompts_of_one_length_keep_one_count_however_the_rest_is_tokenised(both):
    calls = [body_of("messages", [words(50, at)], f"At {at}. {words(900, 0)}") for at in range(9)]
    hashed, _ = both((body, answer("messages", "Yes.", 1000 + 9 * at, 0)[0]) for at, body in enumerate(calls))
    assert len(set(column(read(hashed), "system_tokens"))) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: row | {"mrc_record": 2}, "a later mrc recorded this"),
        (lambda row: row | {"prefixes": row["prefixes"] | {"hashes": ""}}, "do not fit its hashes"),
        (lambda row: row | {"prefixes": None}, "not as mrc records it"),
    ],
)
def test_a_damaged_or_later_record_is_refused(tmp_path, change, message):
    (row,) = recorded(START_S, body_of("messages", ["Hi"]), answer("messages", "Yes.", 9, 0)[0])
    (tmp_path / "log.jsonl").write_text(json.dumps(change(row)) + "\n")
    with pytest.raises(mrc.MrcError, match=message):
        read(tmp_path / "log.jsonl")


def test_version_1_is_still_written_and_read():
    """Folders of it exist, and a restart goes on in one. So neither the hashes nor the fields may change."""
    stored = Path(__file__).with_name("version-1.jsonl")
    calls = conversations("messages", 0, lambda _: "Be brief. " * 20, count=1, steps=3)
    assert jsonl([row for at, call in enumerate(calls) for row in recorded(START_S + at, *call)]) == stored.read_text()
    assert reused(read(stored)) == [0, 320, 320]

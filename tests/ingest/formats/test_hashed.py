import json

import pytest

from mrc import MrcError
from tests.ingest.logs import column, hashed, jsonl, read, reused, warned


def of_block_size(size, count=40, has_partial=True):
    lengths = [size * (3 + at) + 1 + at * 7 % (size - 1) for at in range(count)]
    return [hashed(at, list(range(1, tokens // size + has_partial + 1)), tokens) for at, tokens in enumerate(lengths)]


@pytest.mark.parametrize("size", [4, 16, 48, 100, 512, 2048])
@pytest.mark.parametrize("has_partial", [True, False])
def test_the_block_size_is_detected_and_a_wrong_one_refused(write, size, has_partial):
    path = write(jsonl(of_block_size(size, has_partial=has_partial)))
    assert read(path).hash_block_tokens == read(path, source_block_size=size).hash_block_tokens == size
    with pytest.raises(
        MrcError, match=rf"line 1: .* contradicts the stated block size of {2 * size}.* show {size} tokens"
    ):
        read(path, source_block_size=2 * size)


def test_a_wrong_size_is_refused_even_if_most_prompts_fit_in_one_block(write):
    path = write(jsonl([hashed(0, [at]) for at in range(90)] + of_block_size(512, 10)))
    with pytest.raises(MrcError, match="contradicts"):
        read(path, source_block_size=1024)


def test_a_block_size_that_the_rows_leave_open_is_asked_for(write):
    path = write(jsonl([hashed(0, [1], 600), hashed(0, [2], 1100)]))
    with pytest.raises(MrcError, match="--source-block-size"):
        read(path)
    assert read(path, source_block_size=2048).hash_block_tokens == 2048


def test_logs_with_different_block_sizes_are_refused(write):
    for other_count in (20, 200):
        with pytest.raises(MrcError, match="different block sizes"):
            read([write(jsonl(of_block_size(16, 200)), "a"), write(jsonl(of_block_size(64, other_count)), "b")])


def test_a_few_misfits_are_trimmed_and_reported(write):
    misfits = [hashed(50, [1, 2, 3, 4, 5], 600), hashed(51, [1], 2000)]
    trace = read(write(jsonl(of_block_size(512, 26) + misfits)))
    assert [sum(entry["tokens"] for entry in path) for path in column(trace, "path")[-2:]] == [600, 512]
    assert warned(trace, "trimmed to the shorter of the two: 2 (first:")


def test_content_ids_and_chained_ids_give_the_same_sharing(write):
    content = [[1, 2, 3], [4, 2, 3], [1, 2, 2], [4, 2, 3]]
    chained = [[1, 2, 3], [4, 5, 6], [1, 2, 7], [4, 5, 6]]
    for lists in (content, chained):
        assert reused(read(write(jsonl(hashed(0, ids, 1536) for ids in lists)))) == [0, 0, 1024, 1536]


def test_a_block_used_in_part_is_the_same_block(write):
    assert reused(read(write(jsonl([hashed(0, [1, 2], 1024), hashed(1, [1, 2], 700), hashed(2, [], 0)])))) == [
        0,
        700,
        0,
    ]


@pytest.mark.parametrize("field", ["model", "model_version", "quantization", "tp_size", "lora_id", "cache_salt"])
def test_key_spaces_share_nothing(write, field):
    trace = read(write(jsonl(hashed(0, [1, 2], **{field: value}) for value in ("a", "b", None, "a"))))
    assert reused(trace) == [0, 0, 0, 612]
    assert warned(trace, "3 key spaces") == (field != "model")


def weka(scope="local"):
    def request(t, ids, model="big"):
        return {"t": t, "type": "n", "model": model, "in": 64 * len(ids) + 9, "out": 5, "hash_ids": ids}

    agent = {"t": 10, "type": "subagent", "requests": [request(0, [1, 2], "small"), request(3, [1, 9])]}
    return {
        "id": "x",
        "block_size": 64,
        "hash_id_scope": scope,
        "requests": [request(0, [1, 2]), agent, request(12, [1, 2, 3])],
    }


def test_weka_offsets_sub_agents_and_keeps_files_apart(write, tmp_path):
    one = read(write(json.dumps(weka(), indent=1), "set/a.json"))
    assert (column(one, "time_s"), reused(one)) == ([0, 10, 12, 13], [0, 0, 128, 64])
    assert not one.provenance.warnings
    write(json.dumps(weka()), "set/b.json")
    both = read(tmp_path / "set")
    assert (sum(reused(both)), column(both, "conversation")) == (2 * 192, [0, 1] * 4)
    assert warned(both, "--concurrency")
    in_turn = read(tmp_path / "set", concurrency=1)
    assert column(in_turn, "time_s") == [0, 10, 12, 13, 13, 23, 25, 26]
    assert not in_turn.provenance.warnings


def test_weka_global_ids_are_shared_and_its_block_size_is_checked(write):
    assert sum(reused(read(write(jsonl([weka("global")] * 2))))) == 192 + 128 + 128 + 192 + 128
    with pytest.raises(MrcError, match="contradicts the stated block size of 16"):
        read(write(json.dumps(weka() | {"block_size": 16})))
    with pytest.raises(MrcError, match=r"line 1: in requests: .*`t`"):
        read(write(json.dumps(weka()).replace('"t": 12, ', "")))


def test_bailian_turns_lead_back_to_one_conversation(write):
    turns = [(7, 5, [1, 2, 3]), (3, -1, [1]), (5, 3, [1, 2]), (4, -1, [2, 1]), (9, 8, [6])]
    records = (
        hashed(chat / 2, ids, 16 * len(ids), chat_id=chat, parent_chat_id=parent, type="text")
        for chat, parent, ids in turns
    )
    trace = read(write(jsonl(records)))
    assert (trace.provenance.format, column(trace, "time_s")) == ("bailian", [1.5, 2, 2.5, 3.5, 4.5])
    assert (column(trace, "conversation"), reused(trace)) == ([0, 1, 0, 0, 2], [0, 0, 16, 32, 0])
    assert set(column(trace, "class")) == {"text"}


def test_lmcache_has_full_chunks_and_a_key_space_per_dtype(write):
    wide = ["0x" + digit + "0" * 63 for digit in "123"]
    lookups = [("bfloat16", wide[:2]), ("bfloat16", wide[::2]), ("float8", wide[:2])]
    common = {"timestamp": 1772619302.5, "request_id": "r", "model_name": "m", "chunk_size": 256, "seq_len": 600}
    trace = read(
        write(jsonl(common | {"dtypes": [dtype], "shapes": [[2, 32]], "chunk_hashes": ids} for dtype, ids in lookups))
    )
    assert (trace.provenance.format, reused(trace), column(trace, "time_s")[0]) == (
        "lmcache",
        [0, 256, 0],
        1772619302.5,
    )


def dynamo(received_ms, hashes, **fields):
    replay = {"trace_block_size": 64, "input_length": 100, "input_sequence_hashes": hashes}
    request = {"request_id": "r", "request_received_ms": received_ms, "output_tokens": 7, "replay": replay} | fields
    return {
        "schema": "dynamo.request.trace.v1",
        "event_type": "request_end",
        "event_time_unix_ms": 9000,
        "request": request,
    }


def test_dynamo_uses_arrival_times_and_skips_other_events(write):
    observed = {"cached_tokens": 64, "ttft_ms": 250, "worker": {"prefill_worker_id": 2**63 + 1}}
    events = [
        {"timestamp": 5, "event": dynamo(2000, [2**64 - 1, 8], **observed) | {"agent_context": {"session_id": "s"}}},
        {"timestamp": 6, "event": {"schema": "dynamo.request.trace.v1", "event_type": "tool_start"}},
        dynamo(1000, [-1, 9]),
        dynamo(None, [5, 6], total_time_ms=500),
    ]
    trace = read(write(jsonl(events)))
    assert (column(trace, "time_s"), reused(trace)) == ([1, 2, 8.5], [0, 64, 0])
    assert [column(trace, name)[1] for name in ("cached_tokens", "ttft_s", "node")] == [64, 0.25, str(2**63 + 1)]
    assert column(trace, "conversation") == [None, 0, None]


def test_dynamo_without_hashes_is_refused(write):
    path = write(jsonl([dynamo(1000, [], replay=None, input_tokens=100)]))
    with pytest.raises(MrcError, match="DYN_REQUEST_TRACE=1"):
        read(path)
    assert column(read(path, lengths_only=True), "input_tokens") == [100]


def test_ragpulse_chains_chunks_and_joins_weeks(write, tmp_path):
    def request(time, passages):
        ids = {"user_input": [1], "sys_prompt": [1], "passages_ids": passages, "history": [], "web_search": []}
        return {"timestamp": str(time), "input_length": 170, "output_length": 1, "hash_ids": ids, "session_id": "s"}

    path = write(jsonl([request(5, [1, 2]), request(604000, [2, 1]), request(3, [1, 2])]), "0_trace.jsonl")
    with pytest.raises(MrcError, match=r"line 1: .*side files"):
        read(path)
    write(jsonl([{"sys_prompt_id": 1, "token_length": 100}]), "1_sys_prompt.jsonl")
    write(jsonl({"passage_id": at, "token_length": 20 * at} for at in (1, 2)), "2_passages.jsonl")
    write(jsonl([{"user_input_id": 1, "token_length": 4}]), "4_user_input.jsonl")
    for inputs in (path, tmp_path):
        trace = read(inputs)
        assert (column(trace, "time_s"), reused(trace)) == ([5, 604000, 604803], [0, 100, 164])
        assert column(trace, "system_tokens") == [100] * 3


@pytest.mark.parametrize(
    "events",
    [
        '[1772619302.5,[{"type":"BlockStored","block_hashes":[71],"token_ids":[9,4,8,2],"block_size":4}],0]\n',
        '[1772619302.5,[["BlockStored",[71],null,[9,4,8,2],4,null,"GPU"]]]\n',
        '{"type": "BlockRemoved", "block_hashes": [71]}\n',
        b"\x93\xcb\x41\xda\x00\x00\x00\x00\x00\x00\x91\x97\xabBlockStored\x91\x47\xc0\x00",
    ],
)
def test_kv_events_are_refused(write, events):
    with pytest.raises(MrcError, match=r"none when it hits.*--enable-log-requests"):
        read(write(events))


def test_hashes_without_lengths_need_their_block_size(write):
    path = write(jsonl({"hash_ids": ids} for ids in ([1, 2], [1, 3, 4])))
    with pytest.raises(MrcError, match=r"line 1: .*--source-block-size"):
        read(path)
    trace = read(path, source_block_size=16)
    assert (column(trace, "input_tokens"), reused(trace)) == ([32, 48], [0, 16])
    assert warned(trace, "taken to fill their blocks: 2")

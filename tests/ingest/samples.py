"""One conversation of three calls, as each declared format logs it."""

from datetime import UTC, datetime

from tests.recording.scenes import recorded

START_S = 1_772_619_000
SENT_S, REPLY_S = [0, 40, 100], 5
INPUT, OUTPUT, CACHED, WRITTEN = [1024, 1536, 2048], [30, 50, 70], [0, 960, 1472], [1000, 570, 570]
#: What an unbounded cache holds of each prompt, going by the lengths.
REUSED = [0, 1054, 1586]
TURNS = range(3)
CHAT = [
    {"role": ("user", "assistant")[at % 2], "content": f"secret words {at} " * (8 if at % 2 else 90)} for at in range(6)
]


def iso(offset_s):
    return f"{datetime.fromtimestamp(START_S + offset_s, UTC):%Y-%m-%dT%H:%M:%S}.000Z"


def prompt(turn):
    return CHAT[: 2 * turn + 1]


def reply(turn):
    return CHAT[2 * turn + 1]


def text(turn):
    return "".join(message["content"] for message in prompt(turn))


def fresh(turn):
    return INPUT[turn] - CACHED[turn] - WRITTEN[turn]


def anthropic_usage(turn):
    cached = {"cache_read_input_tokens": CACHED[turn], "cache_creation_input_tokens": WRITTEN[turn]}
    return {"input_tokens": fresh(turn), "output_tokens": OUTPUT[turn]} | cached


def openai_usage(turn):
    details = {"cached_tokens": CACHED[turn]}
    return {"prompt_tokens": INPUT[turn], "completion_tokens": OUTPUT[turn], "prompt_tokens_details": details}


def openai_response(turn):
    choice = {"message": reply(turn), "finish_reason": "stop"}
    return {
        "id": f"r{turn}",
        "model": "m",
        "created": START_S + SENT_S[turn],
        "choices": [choice],
        "usage": openai_usage(turn),
    }


def anthropic_response(turn):
    return reply(turn) | {"stop_reason": "end_turn", "usage": anthropic_usage(turn)}


def claude_code(session="s", turns=TURNS, calls="msg", **more):
    """Each call has two rows, of which the first has only a part of the output."""
    rows = []
    for turn in turns:
        message = {"id": f"{calls}{turn}", "model": "m", "role": "assistant", "usage": anthropic_usage(turn)}
        early = {"usage": anthropic_usage(turn) | {"output_tokens": 1}, "content": [{"type": "text", "text": "secret"}]}
        late = {"stop_reason": "tool_use", "content": [{"type": "tool_use", "input": {"command": "secret"}}]}
        asked = [{"type": "tool_result", "content": "secret"}] if turn else "secret"
        events = [
            ("user", 0, {"content": asked}),
            ("assistant", 1, message | early),
            ("assistant", REPLY_S, message | late),
        ]
        for at, (kind, after_s, message) in enumerate(events, 3 * turn):
            ids = {
                "uuid": f"{calls}-{at}",
                "parentUuid": f"{calls}-{at - 1}",
                "sessionId": session,
                "version": f"2.{at}",
            }
            rows.append(ids | {"type": kind, "timestamp": iso(SENT_S[turn] + after_s), "message": message} | more)
    return rows


def codex(session="s", turns=TURNS):
    def row(kind, at_s, **payload):
        return {"timestamp": iso(at_s), "type": kind, "payload": payload}

    rows = [row("session_meta", 0, id=session), row("turn_context", 0, model="m")]
    for turn in turns:
        last = {"input_tokens": INPUT[turn], "cached_input_tokens": CACHED[turn], "output_tokens": OUTPUT[turn]}
        total = {"input_tokens": sum(INPUT[: turn + 1]), "output_tokens": sum(OUTPUT[: turn + 1])}
        asked = {"type": "function_call_output", "output": "secret"} if turn else {"type": "message", "role": "user"}
        rows += [
            row("response_item", SENT_S[turn], **asked),
            row("response_item", SENT_S[turn] + REPLY_S, type="function_call", arguments="secret"),
            row(
                "event_msg",
                SENT_S[turn] + 9,
                type="token_count",
                info={"last_token_usage": last, "total_token_usage": total},
            ),
        ]
    return rows


def pi():
    rows = [{"type": "session", "id": "s", "cwd": "/w", "timestamp": iso(0)}]
    for turn in TURNS:
        usage = {"input": fresh(turn), "output": OUTPUT[turn], "cacheRead": CACHED[turn], "cacheWrite": WRITTEN[turn]}
        answer = {"role": "assistant", "model": "m", "usage": usage, "stopReason": "toolUse"}
        for after_s, message in ((0, {"role": "toolResult" if turn else "user"}), (REPLY_S, answer)):
            rows.append(
                {"type": "message", "id": f"e{len(rows)}", "timestamp": iso(SENT_S[turn] + after_s), "message": message}
            )
    return rows


def openhands():
    rows = [{"source": "user", "action": "message", "timestamp": iso(0)}]
    for turn, seen_s in zip(TURNS, [*SENT_S[1:], 200], strict=True):
        call = {"source": "agent", "tool_call_metadata": {"model_response": openai_response(turn)}}
        rows += [
            call | {"action": "run", "timestamp": iso(SENT_S[turn] + REPLY_S)},
            call | {"observation": "run", "timestamp": iso(seen_s)},
        ]
    return rows


def tracelab(turn):
    kinds = {"tool_result" if turn else "user_message": 0, "tool_call": REPLY_S}
    events = [{"event_type": kind, "timestamp": iso(SENT_S[turn] + after_s)} for kind, after_s in kinds.items()]
    counts = {"input_tokens_total": INPUT[turn], "prefix_tokens": CACHED[turn], "output_tokens": OUTPUT[turn]}
    return {"session_id": "s", "round_index": turn, "model": "m", "timing_events": events} | counts


def langfuse(turn):
    usage = {"input": INPUT[turn] - CACHED[turn], "input_cached_tokens": CACHED[turn], "output": OUTPUT[turn]}
    times = {"startTime": iso(SENT_S[turn]), "endTime": iso(SENT_S[turn] + REPLY_S)}
    bodies = {"input": prompt(turn), "output": reply(turn)}
    return (
        {"id": f"g{turn}", "traceId": "t", "type": "GENERATION", "model": "m", "usageDetails": usage} | times | bodies
    )


def bedrock(turn):
    return {
        "schemaType": "ModelInvocationLog",
        "timestamp": iso(SENT_S[turn]),
        "requestId": f"r{turn}",
        "modelId": "m",
        "input": {"inputBodyJson": {"messages": prompt(turn)}, "inputTokenCount": fresh(turn)},
        "output": {"outputBodyJson": anthropic_response(turn), "outputTokenCount": OUTPUT[turn]},
    }


def aiperf(turn):
    metadata = {
        "x_request_id": f"r{turn}",
        "x_correlation_id": "s",
        "request_start_ns": (START_S + SENT_S[turn]) * 10**9,
    }
    lengths = {"input_sequence_length": {"value": INPUT[turn]}, "output_sequence_length": {"value": OUTPUT[turn]}}
    return {"metadata": metadata, "metrics": lengths}


def span(turn, attributes):
    return {"trace_id": "t", "span_id": f"s{turn}", "start_time": iso(SENT_S[turn]), "attributes": attributes}


def otel(turn):
    counts = {"input_tokens": INPUT[turn], "output_tokens": OUTPUT[turn], "cached_tokens": CACHED[turn]}
    attributes = {f"gen_ai.usage.{name}": count for name, count in counts.items()}
    return span(turn, attributes | {"gen_ai.input.messages": prompt(turn), "gen_ai.output.messages": [reply(turn)]})


def openinference(turn):
    counts = {"prompt": INPUT[turn], "completion": OUTPUT[turn], "prompt_details.cache_read": CACHED[turn]}
    attributes = {f"llm.token_count.{name}": count for name, count in counts.items()} | {
        "openinference.span.kind": "LLM"
    }
    for side, messages in (("input", prompt(turn)), ("output", [reply(turn)])):
        attributes[f"llm.{side}_messages"] = [
            {f"message.{name}": value for name, value in message.items()} for message in messages
        ]
    return span(turn, attributes)


def hashes(turn, block_tokens):
    return list(range(1, INPUT[turn] // block_tokens + 1))


def dynamo(turn):
    replay = {"trace_block_size": 512, "input_length": INPUT[turn], "input_sequence_hashes": hashes(turn, 512)}
    request = {"request_received_ms": SENT_S[turn] * 1000, "output_tokens": OUTPUT[turn], "replay": replay}
    return {"event": {"schema": "dynamo.request.trace.v1", "event_type": "request_end", "request": request}}


def lengths(turn, input_name="input_length", output_name="output_length"):
    return {input_name: INPUT[turn], output_name: OUTPUT[turn]}


def each(record):
    return [record(turn) for turn in TURNS]


def ms(turn):
    return SENT_S[turn] * 1000


ANSWERED = [
    message | {"extra": {"response": openai_response(at // 2)}} if at % 2 else message
    for at, message in enumerate(CHAT)
]
TOTALS = {"api_calls": 3, "tokens_sent": sum(INPUT), "tokens_received": sum(OUTPUT)}
SDK_USAGES = each(
    lambda turn: lengths(turn, "prompt_tokens", "completion_tokens") | {"cache_read_tokens": CACHED[turn]}
)
SAMPLES = {
    "mrc-record": each(
        lambda turn: recorded(START_S + SENT_S[turn], {"messages": prompt(turn)}, openai_response(turn))[0]
    ),
    "claude-code": claude_code(),
    "codex": codex(),
    "pi": pi(),
    "openhands": openhands(),
    "openhands-sdk": [{"id": "s", "stats": {"usage_to_metrics": {"agent": {"token_usages": SDK_USAGES}}}}],
    "tracelab": each(tracelab),
    "tracelab-replay": each(
        lambda turn: (
            {"session_id": "s", "arrival_time": 0, "prefix_len": REUSED[turn], "input_len": INPUT[turn] - REUSED[turn]}
            | {"output_len": OUTPUT[turn], "tool_wait_after_ms": (40_000, 60_000, 0)[turn]}
        )
    ),
    "mini-swe-agent": [{"info": {"model_stats": {"api_calls": 3}}, "messages": ANSWERED}],
    "swe-agent": [{"trajectory": [], "history": CHAT, "info": {"model_stats": TOTALS}}],
    "langfuse": [{"trace": {"sessionId": "s"}, "observations": each(langfuse)}],
    "bedrock": each(bedrock),
    "openrouter": each(
        lambda turn: (
            lengths(turn, "tokens_prompt", "tokens_completion")
            | {"created_at": iso(SENT_S[turn]), "tokens_cached": CACHED[turn]}
        )
    ),
    "aiperf": each(aiperf),
    "aiperf-inputs": [{"session_id": "s", "payloads": each(lambda turn: {"messages": prompt(turn)})}],
    "aiperf-messages": each(lambda turn: lengths(turn) | {"timestamp": ms(turn), "messages": prompt(turn)}),
    "aibrix": each(
        lambda turn: {
            "timestamp": ms(turn),
            "requests": [lengths(turn, "Prompt Length", "Output Length") | {"prompt": text(turn)}],
        }
    ),
    "llmservingsim": each(
        lambda turn: (
            lengths(turn, "input_toks", "output_toks")
            | {"arrival_time_ns": SENT_S[turn] * 10**9, "input_tok_ids": hashes(turn, 1)}
        )
    ),
    "tair": each(
        lambda turn: (
            lengths(turn, "input_len", "output_len")
            | {
                "timestamp_us": SENT_S[turn] * 10**6,
                "query_type": "prefix_match",
                "tokens": [],
                "keys": hashes(turn, 16),
            }
        )
    ),
    "dynamo": each(dynamo),
    "bailian": each(
        lambda turn: (
            lengths(turn)
            | {"timestamp": SENT_S[turn], "chat_id": turn, "parent_chat_id": turn - 1, "hash_ids": hashes(turn, 16)}
        )
    ),
    "lmcache": each(
        lambda turn: {"timestamp": START_S + SENT_S[turn], "seq_len": INPUT[turn], "chunk_hashes": hashes(turn, 256)}
    ),
    "mooncake": each(lambda turn: lengths(turn) | {"timestamp": ms(turn), "hash_ids": hashes(turn, 512)}),
    "openinference": each(openinference),
    "otel": each(otel),
    "litellm": each(
        lambda turn: (
            {"call_type": "acompletion", "startTime": START_S + SENT_S[turn], "messages": prompt(turn)}
            | lengths(turn, "prompt_tokens", "completion_tokens")
            | {"response": openai_response(turn)}
        )
    ),
    "sharegpt": [{"conversations": [{"from": message["role"], "value": message["content"]} for message in CHAT]}],
    "claude-trace": each(
        lambda turn: {
            "request": {"timestamp": START_S + SENT_S[turn], "url": "/v1/messages", "body": {"messages": prompt(turn)}},
            "response": {"body": anthropic_response(turn)},
            "logged_at": iso(SENT_S[turn] + REPLY_S),
        }
    ),
    "anthropic": each(
        lambda turn: {
            "timestamp": iso(SENT_S[turn]),
            "request": {"messages": prompt(turn)},
            "response": anthropic_response(turn),
        }
    ),
    "openai": each(lambda turn: {"request": {"messages": prompt(turn)}, "response": openai_response(turn)}),
    "tokens": each(lambda turn: {"time_s": SENT_S[turn], "input_ids": hashes(turn, 1), "output_tokens": OUTPUT[turn]}),
    "prompts": each(lambda turn: lengths(turn) | {"time_s": SENT_S[turn], "prompt": text(turn)}),
    "lmcache-agent": each(
        lambda turn: {
            "timestamp": (START_S + SENT_S[turn]) * 10**6,
            "session_id": "s",
            "input": text(turn),
            "output": reply(turn)["content"],
        }
    ),
    "azure": each(lambda turn: lengths(turn, "ContextTokens", "GeneratedTokens") | {"TIMESTAMP": iso(SENT_S[turn])}),
    "burstgpt": each(lambda turn: lengths(turn, "Request tokens", "Response tokens") | {"Timestamp": SENT_S[turn]}),
    "lengths": each(lambda turn: lengths(turn) | {"time_s": SENT_S[turn], "session_id": "s"}),
}

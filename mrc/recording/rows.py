"""From a request and its reply to the rows that are stored. Whatever is not named here is never written."""

import re
from contextlib import suppress
from functools import partial
from itertools import accumulate, islice
from typing import Any

import numpy as np
import pyarrow as pa

from mrc.ingest import FORMATS
from mrc.ingest.fields import FOREMOST_NAMES, field_named
from mrc.ingest.files.report import BadRecordError
from mrc.ingest.formats.api import chat_parts, reply_in
from mrc.ingest.records.breakpoints import find_breakpoints
from mrc.ingest.records.call import prompts_in
from mrc.ingest.records.chat import Chat, Message, read_chat
from mrc.ingest.records.expressions import paths_in
from mrc.ingest.records.json_values import Record, as_object, first_of, loads, objects_in
from mrc.ingest.records.prefixes import VERSION, Prefixes
from mrc.ingest.records.streamed import whole_response
from mrc.recording.exchange import Body, Exchange
from mrc.recording.hashing import Hasher
from mrc.trace.columns import common_length
from mrc.trace.schema import MOST_TOKENS
from mrc.trace.types import Array

_CODECS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "gzip", "br": "brotli", "zstd": "zstd"}
_UNPACKED_BYTES = 1024
_LAST_EVENTS = (b"\ndata: [DONE]", b"\nevent: message_stop", b"\nevent: response.completed")
_READ_PATHS = (path for text in FORMATS["openai"].declared.fields.values() for path in paths_in(text))
_USAGE_PATHS = [path.split(".")[1:] for path in dict.fromkeys(_READ_PATHS) if path.startswith("usage.")]
#: Any other is stored as "other", since an engine may give the client's stop string as the reason.
_STOP_REASONS = {
    *("stop", "length", "tool_calls", "function_call", "content_filter", "abort", "error", "max_output_tokens"),
    *("end_turn", "max_tokens", "stop_sequence", "tool_use", "pause_turn", "refusal", "model_context_window_exceeded"),
}
_HASHED_FIELDS = ("tenant", "conversation", "salt", "adapter")
_is_model_name = re.compile(r"[\w./:@+-]{1,128}", re.ASCII).fullmatch
_is_credential = re.compile(r"auth|cookie|key|token|secret|passw|credential|signature|jwt").search
_FIRST_TOKEN = re.compile(
    rb'"(content|text|delta|reasoning|reasoning_content|thinking|arguments|partial_json)": ?"[^"]'
)


class TooLongError(Exception):
    """A body unpacks to more than its limit."""


def rows_of(exchange: Exchange, hasher: Hasher) -> list[Record]:
    """One for each prompt. A request that was refused leaves only its time and status."""
    head: Record = {"mrc_record": VERSION, "time_s": round(exchange.time_s, 6)}
    failed = [head | {"status": "failed", "status_code": exchange.status_code}]
    if exchange.status_code >= 300:
        return failed
    try:
        request, replied = as_object(loads(_unpacked(exchange.request))), _unpacked(exchange.reply)
    except BadRecordError:
        if exchange.status_code:
            raise
        # The client left before it had sent all of it.
        return failed
    # Clients close a stream at its last event, before the server does.
    is_whole = exchange.is_whole or any(last in replied for last in _LAST_EVENTS)
    response = as_object(whole_response(replied.decode(errors="replace")))
    is_failed = bool(response.get("error")) or response.get("status") == "failed"
    head |= {"status": "failed" if is_failed else "ok" if is_whole else "cancelled", "key_id": hasher.key_id}
    head |= _labels(exchange, request, response, hasher) | _times(exchange, replied, is_whole=is_whole)
    reply, reply_ids = reply_in(response)
    if first_of(request, "messages", "input") is not None:
        rows = [_of_chat(request, response, Message("assistant", reply) if isinstance(reply, str) else reply, hasher)]
    else:
        prompts = prompts_in(request.get("prompt"))
        reply_text = (reply.text if isinstance(reply, Message) else reply or "") * (len(prompts) == 1)
        rows = [_of_prompt(prompt, reply_text, reply_ids if len(prompts) == 1 else None, hasher) for prompt in prompts]
    # Usage is summed over the prompts of a call.
    if len(rows) == 1:
        head |= {"stop_reason": _stop_reason(response), "usage": _usage(response) or None}
    return [{name: value for name, value in (head | row).items() if value is not None} for row in rows]


def _unpacked(body: Body) -> bytes:
    data, encoding = b"".join(body.chunks), body.encoding.strip().lower()
    if encoding not in ("", "identity"):
        stream, pieces = pa.input_stream(pa.py_buffer(data), _CODECS[encoding]), list[bytes]()
        # A stream that the client left is cut off, and what came before that counts.
        with suppress(OSError):
            pieces += islice(iter(partial(stream.read, _UNPACKED_BYTES), b""), body.most_bytes // _UNPACKED_BYTES + 1)
        data = b"".join(pieces)
    if len(data) > body.most_bytes:
        raise TooLongError
    return data


def _labels(exchange: Exchange, request: Record, response: Record, hasher: Hasher) -> Record:
    """What a client chose is hashed. Only a header that the operator named, and that is no credential, stays text."""
    given = as_object(request.get("metadata")) | request | {"user": first_of(request, "safety_identifier", "user")}
    named = {field_named(name): value for name, value in given.items() if isinstance(value, str | int) and value != ""}
    labels: Record = {FOREMOST_NAMES[field]: hasher.label(named[field]) for field in _HASHED_FIELDS if field in named}
    for field, value in exchange.labels.items():
        is_plain = field != "conversation" and not _is_credential(exchange.label_headers[field])
        labels[field] = value[:128].encode(errors="replace").decode() if is_plain else hasher.label(value)
    if model := response.get("model") or request.get("model"):
        labels["model"] = model if isinstance(model, str) and _is_model_name(model) else hasher.label(model)
    return labels | {"priority": _count(request.get("priority"), -MOST_TOKENS)}


def _times(exchange: Exchange, replied: bytes, *, is_whole: bool) -> Record:
    """A stream may open with events that hold no token, before its prefill."""
    ttft_s, reply = exchange.ttft_s, exchange.reply
    is_plain_stream = reply.size_bytes == len(replied) and not replied.lstrip().startswith(b"{")
    if is_plain_stream and (token := _FIRST_TOKEN.search(replied)):
        arrivals = zip(accumulate(map(len, reply.chunks)), exchange.chunk_times_s, strict=False)
        ttft_s = next((time_s for end, time_s in arrivals if end >= token.end()), None)
    e2e_s = exchange.e2e_s if is_whole else None
    return {"ttft_s": ttft_s and round(ttft_s, 6), "e2e_s": e2e_s and round(e2e_s, 6)}


def _count(value: Any, least: int = 0) -> int | None:
    return value if type(value) is int and least <= value <= MOST_TOKENS else None


def _usage(response: Record) -> Record:
    """The counts that mrc reads, where the server put them."""
    usage: Record = {}
    for *outers, name in _USAGE_PATHS:
        source, holder = as_object(response.get("usage")), usage
        for outer in outers:
            source = as_object(source.get(outer))
        if (count := _count(source.get(name))) is not None:
            for outer in outers:
                holder = holder.setdefault(outer, {})
            holder[name] = count
    return usage


def _stop_reason(response: Record) -> str | None:
    reasons = [choice.get("finish_reason") for choice in objects_in(response.get("choices"))[:1]]
    reasons += [response.get("stop_reason"), as_object(response.get("incomplete_details")).get("reason")]
    if response.get("status") == "completed":
        has_call = any(str(item.get("type")).endswith("_call") for item in objects_in(response.get("output"))[-1:])
        reasons.append("tool_calls" if has_call else "stop")
    return next((reason if str(reason) in _STOP_REASONS else "other" for reason in reasons if reason), None)


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")


def _parts(chat: Chat) -> list[bytes]:
    texts = [Chat((), chat.tools).plain_text(), *(Chat((message,)).plain_text() for message in chat.messages)]
    return [_utf8(text) for text in texts if text]


def _of_chat(request: Record, response: Record, reply: Message | None, hasher: Hasher) -> Record:
    items, system, tools = chat_parts(request)
    chat = read_chat(items, system, tools)
    prompt, parts = _parts(chat), _parts(Chat((reply,) if reply else ()))
    whole = np.frombuffer(b"".join(prompt), np.uint8)
    marks = [
        (common_length(np.frombuffer(_utf8(mark.prefix.plain_text()), np.uint8), whole), mark.position, mark.ttl_s)
        for mark in find_breakpoints(request, chat, tools, system, items)
    ]
    parts = [*prompt, *parts]
    system_bytes = len(_utf8(chat.preamble().plain_text()))
    prefixes = Prefixes(hasher.prefixes(parts), list(map(len, parts)), len(whole), system_bytes, marks)
    if "input" in request:
        conversation = as_object(request.get("conversation")).get("id") or request.get("conversation")
        if earlier := conversation or request.get("previous_response_id"):
            prefixes.continues = hasher.label(earlier)
        kept_as = conversation, request.get("store") is not False and response.get("id")
        prefixes.kept_as = [hasher.label(name) for name in kept_as if name]
    return {"after_tool_result": chat.last_role == "tool", "prefixes": prefixes}


def _of_prompt(prompt: Array | str | None, reply: str, reply_ids: Array | None, hasher: Hasher) -> Record:
    """The reply is in the same part, as it is when the next prompt repeats both."""
    if prompt is None:
        raise BadRecordError("the request has no messages, input or prompt")
    if isinstance(prompt, str):
        head, tail = _utf8(prompt), _utf8(reply)
    else:
        head, tail = (b"" if ids is None else ids.astype("<u4").tobytes() for ids in (prompt, reply_ids))
    return {"prefixes": Prefixes(hasher.prefixes([head + tail]), [len(head + tail)], len(head))}

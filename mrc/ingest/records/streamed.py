"""A response that a proxy logged as its stream of events, put together again."""

import re
from collections.abc import Iterator
from typing import Any

from mrc.ingest.records.json_values import Record, as_object, objects_in

# Gateways send comments while the model is silent.
_STREAM_START = re.compile(r"\s*+((id|retry)?:.*+\s++)*+(data|event):")


def whole_response(logged: Any) -> Any:
    """Server-sent events, or a list of them, as the response of a call without streaming. Others pass through."""
    if isinstance(logged, str) and _STREAM_START.match(logged):
        lines = (line.strip() for line in logged.split("\n"))
        events = [as_object(line.removeprefix("data:")) for line in lines if line.startswith("data:")]
    elif isinstance(logged, list) and logged and _is_event(as_object(logged[0])):
        events = list(map(as_object, logged))
    else:
        return logged
    head: Record = {}
    usage: Record = {}
    parts: dict[str, Record] = {}
    for event in events:
        if reason := as_object(event.get("delta")).get("stop_reason") or _finish_reason(event):
            head["stop_reason"] = reason
        if error := event.get("error"):
            head["error"] = error
        if event.get("type") in ("response.completed", "response.incomplete", "response.failed"):
            return as_object(event.get("response"))
        body = as_object(event.get("message")) or event
        head = {name: body[name] for name in ("id", "model", "created") if body.get(name)} | head
        usage |= {name: count for name, count in as_object(body.get("usage")).items() if count is not None}
        for key, kind, fragments in _fragments(event):
            part = parts.setdefault(key, {"type": kind})
            part |= {name: part.get(name, "") + text for name, text in fragments.items() if isinstance(text, str)}
    return head | {"usage": usage, "content": list(parts.values())}


def _finish_reason(event: Record) -> Any:
    return next((choice.get("finish_reason") for choice in objects_in(event.get("choices"))), None)


def _is_event(item: Record) -> bool:
    return "choices" in item or item.get("type") in ("message_start", "response.created")


def _fragments(event: Record) -> Iterator[tuple[str, Any, Record]]:
    """(which part of the reply, its type, the texts to append to its fields)."""
    block, delta = as_object(event.get("content_block")), as_object(event.get("delta"))
    if "index" in event and (block or delta):
        yield str(event["index"]), block.get("type", "text"), block | delta | {"type": None}
        yield str(event["index"]), None, {"arguments": delta.get("partial_json")}
    for choice in objects_in(event.get("choices")):
        if not choice.get("index"):
            delta = as_object(choice.get("delta"))
            yield "reasoning", "thinking", {"thinking": delta.get("reasoning_content") or delta.get("reasoning")}
            yield "text", "text", {"text": delta.get("content") or choice.get("text")}
            for call in objects_in(delta.get("tool_calls")):
                yield f"call {call.get('index')}", "tool_call", as_object(call.get("function")) | {"id": call.get("id")}

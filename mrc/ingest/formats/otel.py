"""OpenTelemetry spans with the GenAI attributes, in their current spelling and in the older, indexed one."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mrc.ingest.formats.api import RecordReader
from mrc.ingest.job import ReadJob, incomplete_prompts
from mrc.ingest.records.call import Call, named_fields
from mrc.ingest.records.chat import Chat, Message, read_chat, read_reply
from mrc.ingest.records.content import Content
from mrc.ingest.records.json_values import Record, as_object, embedded, first_of, objects_in

_GROUPS = (
    "resourceSpans",
    "resource_spans",
    "batches",
    "scopeSpans",
    "scope_spans",
    "instrumentationLibrarySpans",
    "spans",
)
_NOT_INFERENCE = {
    "invoke_agent",
    "create_agent",
    "invoke_workflow",
    "execute_tool",
    "embeddings",
    "embedding",
    "retrieval",
}
_CACHE_WRITES = (
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "gen_ai.usage.cache_write.input_tokens",
)
_ERROR_CODES = ("2", "ERROR", "STATUS_CODE_ERROR")
_JSON_CONTENT = ("gen_ai.input.messages", "gen_ai.system_instructions", "gen_ai.tool.definitions")
_REMEDY = "Raise OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT and OTEL_ATTRIBUTE_COUNT_LIMIT, and any such limit in the collector."
_SOURCES = {
    "input_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
    "output_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
    "cached_tokens": (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "gen_ai.usage.cached_tokens",
    ),
    "ttft_s": ("gen_ai.latency.time_to_first_token", "gen_ai.response.time_to_first_chunk"),
    "e2e_s": ("gen_ai.latency.e2e",),
    "model": ("gen_ai.request.model", "gen_ai.response.model"),
    "conversation": ("gen_ai.conversation.id", "session.id"),
    "tenant": ("tenant.id", "user.id", "enduser.id"),
    "node": ("server.address", "k8s.pod.name", "host.name"),
}


class Otel(RecordReader):
    def __init__(self, job: ReadJob) -> None:
        super().__init__(job)
        # Spans are named by (trace id, span id).
        self._parents: dict[tuple[str, str], tuple[str, str]] = {}
        self._rows: dict[tuple[str, str], int] = {}
        self._spans: list[tuple[str, str] | None] = []

    @staticmethod
    def matches(content: Content) -> bool:
        sample = content.sample
        is_span = sample.has_any("attributes", "tags", "spans") and b'"gen_ai.' in content.head
        return is_span or sample.has_any("resourceSpans", "batches", "scopeSpans")

    def read(self, content: Content) -> None:
        self._spans = []
        rows = self.job.calls.add_all(content, self.all_calls(content))
        self._rows |= {span: row for span, row in zip(self._spans, rows.tolist(), strict=True) if span and row >= 0}

    def calls(self, record: Record, line: int, place: str) -> Iterator[Call]:
        found = []
        for span, resource in _spans(record, {}):
            name, parent = _names(span)
            if name in self._parents:
                continue
            if name:
                self._parents[name] = (name[0], parent)
            if call := _call(span, resource, line):
                if call.prompt and _is_cut(span, call.fields) and not self.options.lengths_only:
                    raise incomplete_prompts(place, "a span's messages were cut short", _REMEDY, has_counts=True)
                found.append((name, call))
        self._spans += [name for name, _ in found]
        return (call for _, call in found)

    def finish(self) -> None:
        """Frameworks wrap a model call in spans that repeat its usage. Each call must count once."""
        log, repeats = self.job.requests, set()
        has_prompt, input_tokens = ~np.isnan(log["store"]), log["input_tokens"]
        for span, row in self._rows.items():
            seen = {span}
            while (span := self._parents.get(span, span)) not in seen:
                seen.add(span)
                if (outer := self._rows.get(span)) is not None:
                    outer_says_more = (
                        has_prompt[outer] > has_prompt[row] and not input_tokens[outer] > input_tokens[row]
                    )
                    repeats.add(row if outer_says_more else outer)
        what = "Spans that repeat the model call of a span around or inside them"
        log.drop("nested-spans", what, np.array(sorted(repeats), np.int64))
        if len(log) and not has_prompt.any() and not self.options.lengths_only:
            self.report.warn(
                "spans-without-messages",
                "The spans hold no messages. Most instrumentations record them under "
                "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY.",
            )


def _spans(node: Record, resource: Record) -> Iterator[tuple[Record, Record]]:
    resource = _attributes(as_object(node.get("resource"))) or resource
    groups = [node[name] for name in _GROUPS if isinstance(node.get(name), list)]
    if not groups:
        yield node, resource
    for child in (child for group in groups for child in group):
        yield from _spans(as_object(child), resource)


def _names(span: Record) -> tuple[tuple[str, str] | None, str]:
    """The span's own name, and its parent's span id."""
    context = as_object(span.get("context")) or span
    trace_id = first_of(context, "traceId", "trace_id", "traceID")
    span_id = first_of(context, "spanId", "span_id", "spanID")
    parent = next(iter(objects_in(span.get("references"))), as_object(span.get("parent")))
    parent_id = first_of(span, "parentSpanId", "parent_span_id", "parent_id") or first_of(parent, "span_id", "spanID")
    return (str(trace_id), str(span_id)) if span_id else None, str(parent_id)


def _call(span: Record, resource: Record, line: int) -> Call | None:
    attributes = resource | _attributes(span)
    events = objects_in(span.get("events"))
    for event in events:
        attributes = _attributes(event) | attributes
    if str(first_of(attributes, "gen_ai.operation.name", "llm.request.type")) in _NOT_INFERENCE:
        return None
    fields = named_fields(**{field: first_of(attributes, *names) for field, names in _SOURCES.items()})
    fields |= named_fields(input_tokens=_whole_input_tokens(attributes))
    prompt = _prompt(attributes, events)
    if prompt is None and first_of(attributes, *_SOURCES["input_tokens"]) is None:
        return None
    time = first_of(span, "startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime")
    stamp = {"time_ns" if "startTimeUnixNano" in span else "time": time}
    has_failed = str(first_of(as_object(span.get("status")), "code", "status_code")).upper() in _ERROR_CODES
    return Call(line, attributes | fields | stamp, prompt, _reply(attributes), has_failed=has_failed)


def _whole_input_tokens(attributes: Record) -> float | None:
    """The count should include cached tokens. One that is smaller than they are was copied from Anthropic's usage."""
    try:
        counted = float(first_of(attributes, *_SOURCES["input_tokens"]))
        cached = sum(float(first_of(attributes, *names) or 0) for names in (_SOURCES["cached_tokens"], _CACHE_WRITES))
    except (TypeError, ValueError):
        return None
    return counted + cached if 0 <= counted < cached else None


def _is_cut(span: Record, attributes: Record) -> bool:
    """A limit on length leaves JSON unclosed. A limit on the number of attributes drops whole indexed messages."""
    texts = (attributes.get(name) for name in _JSON_CONTENT)
    if any(isinstance(text, str) and text.startswith("[{") and embedded(text) is text for text in texts):
        return True
    has_dropped = str(first_of(span, "droppedAttributesCount", "dropped_attributes_count") or 0) != "0"
    return has_dropped and any(name.startswith("gen_ai.prompt.") for name in attributes)


def _prompt(attributes: Record, events: list[Record]) -> Chat | None:
    messages = embedded(first_of(attributes, "gen_ai.input.messages", "gen_ai.prompt"))
    messages = messages or _indexed(attributes, "gen_ai.prompt.")
    named = ((str(event.get("name")).split("."), event) for event in events)
    messages = messages or [
        {"role": name[1]} | _attributes(event) for name, event in named if name[::2] == ["gen_ai", "message"]
    ]
    if not messages:
        return None
    if isinstance(messages, list):
        messages = [{"role": "user"} | message if isinstance(message, dict) else message for message in messages]
    tools = attributes.get("gen_ai.tool.definitions") or _indexed(attributes, "llm.request.functions.")
    # Tools that were cut short are no list. `_is_cut` refuses them.
    tools = None if isinstance(embedded(tools), str) else tools
    return read_chat(messages, embedded(attributes.get("gen_ai.system_instructions")), tools)


def _reply(attributes: Record) -> Message | None:
    messages = embedded(first_of(attributes, "gen_ai.output.messages", "gen_ai.completion"))
    messages = messages or [{"role": "assistant"} | choice for choice in _indexed(attributes, "gen_ai.completion.")]
    return read_reply(messages[:1] if isinstance(messages, list) else messages)


def _indexed(attributes: Record, prefix: str) -> list[Record]:
    """The list that attributes such as `gen_ai.prompt.0.role` and `gen_ai.prompt.2.tool_calls.0.name` spell out."""
    items: dict[int, Record] = {}
    for name, value in attributes.items():
        if name.startswith(prefix):
            index, _, field = name[len(prefix) :].partition(".")
            if index.isdecimal():
                items.setdefault(int(index), {})[field] = value
    return [item | {"tool_calls": _indexed(item, "tool_calls.")} for _, item in sorted(items.items())]


def _attributes(holder: Record) -> Record:
    listed = embedded(first_of(holder, "attributes", "tags"))
    if isinstance(listed, list):
        return {str(pair.get("key")): _value(pair.get("value")) for pair in map(as_object, listed)}
    return as_object(listed)


def _value(value: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    if not isinstance(value, dict):
        return value
    kind, inner = next(iter(value.items()), ("", None))
    if kind.startswith("array"):
        return [_value(item) for item in as_object(inner).get("values") or ()]
    return _attributes({"attributes": as_object(inner).get("values")}) if kind.startswith("kvlist") else inner

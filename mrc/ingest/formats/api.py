"""Calls to the OpenAI and Anthropic APIs: bare requests, request and response pairs, and batch files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mrc.ingest.fields import ALIASES, plain
from mrc.ingest.files.report import BadRecordError
from mrc.ingest.formats.declared import Declared
from mrc.ingest.job import ReadJob
from mrc.ingest.records.breakpoints import find_breakpoints
from mrc.ingest.records.call import Call, prompts_in, token_ids
from mrc.ingest.records.chat import Chat, Message, read_chat, read_messages, read_reply
from mrc.ingest.records.content import Content
from mrc.ingest.records.json_values import Record, as_object, embedded, first_of
from mrc.ingest.records.streamed import whole_response
from mrc.trace.types import Array

# Where logs keep the body of a request, and that of a response.
_REQUEST_HOMES = ("body", "request", "request_body", "params", "kwargs")
_RESPONSE_HOMES = ("response", "response_body", "result", "message", "body", "body_raw")
_PROMPT_NAMES = ("messages", "input", "prompt")
_RESPONSE_NAMES = ("choices", "usage", "output", "stop_reason")
_COUNT_NAMES = {*ALIASES["input_tokens"], *ALIASES["output_tokens"]}
# Top-level names that a spreadsheet or an export may have written in another case.
_OTHER_NAMES = (
    "system tools instructions previous_response_id custom_id error status metadata model_parameters "
    "proxy_server_request startTime completionStartTime endTime attributes"
)
_CANONICAL = {
    plain(name): name
    for name in (*_REQUEST_HOMES, *_RESPONSE_HOMES, *_PROMPT_NAMES, *_RESPONSE_NAMES, *_OTHER_NAMES.split())
}
# What an API calls the fields of rows of prompts.
_API_NAMES = {"system": "system", "messages": "messages", "prompt": "prompt", "reply": "response"}
_API_NAMES |= {"tokens": "prompt_token_ids", "reply_tokens": "output_token_ids"}
_STATED = _API_NAMES | {"reply": "stated reply", "request_body": "request_body", "response_body": "response_body"}
# `text`, `tokens` and `output` mean too many other things here.
_SYNONYMS = {
    alias: name for field, name in _API_NAMES.items() for alias in {*ALIASES[field]} - {"text", "tokens", "output"}
}
MISSING_PREVIOUS = "missing-previous-response", "Requests that continue a response which is not earlier in the log"


class RecordReader(Declared):
    """A format in which each JSON record or table row gives some calls."""

    def read(self, content: Content) -> None:
        self.job.calls.add_all(content, self.all_calls(content), self.declared.time_unit)

    def all_calls(self, content: Content) -> Iterator[Call]:
        for batch in self.calls_in(content):
            fields = batch.file.columns | batch.file.declared
            stated = {name: batch.values(field) for field, name in _STATED.items() if field in fields}
            # Reading a call rearranges its record, so the user's columns are looked up before.
            columns = batch.stated() if batch.file.columns else None
            for row, record in batch.records():
                record = {_CANONICAL.get(plain(name), name): value for name, value in record.items()}
                record |= {name: values[row] for name, values in stated.items()}
                with batch.guard(row):
                    for call in list(self.calls(record, int(batch.lines[row]), batch.place(row))):
                        yield replace(call, fields=call.fields | columns[row]) if columns else call

    def calls(self, record: Record, line: int, place: str) -> Iterator[Call]:
        raise NotImplementedError


class OpenAi(RecordReader):
    def __init__(self, job: ReadJob) -> None:
        super().__init__(job)
        # By the id of a response or a conversation: the history that the server keeps.
        self._histories: dict[str, tuple[Message, ...]] = {}
        self._columns = self.options.columns()
        self._messages: dict[Message, Message] = {}

    @classmethod
    def matches(cls, content: Content) -> bool:
        sample = content.sample
        if cls.declared.marks:
            return super().matches(content)
        marks = ("messages", "custom_id", "choices", "usage.prompt_tokens", "usage.input_tokens", "input.0.role")
        nested = [f"{home}.{name}" for home in _REQUEST_HOMES for name in (*_PROMPT_NAMES, "body")]
        beside_input = ["instructions", "previous_response_id", *["model"] * bool(content.json_layout)]
        is_responses_call = sample.has("input") and sample.has_any(*beside_input)
        return is_responses_call or sample.has_any(*marks, *nested, "response.usage", "response.choices")

    def calls(self, record: Record, line: int, place: str) -> Iterator[Call]:
        record = _as_nested(record)
        has_bodies = "request_body" in self.declared.fields
        bodies = _as_bodies(record) if has_bodies else record
        if stated := {name: record[name] for name in ("messages", "prompt") if has_bodies and name in self._columns}:
            bodies["request"] = stated
        request = _find(bodies, _REQUEST_HOMES, _PROMPT_NAMES) or {}
        response = _find(bodies, _RESPONSE_HOMES, _RESPONSE_NAMES) or {}
        usage = as_object(response.get("usage")) or as_object(record.get("usage"))
        custom_id = record.get("custom_id")
        has_request = bool(request or record.get("prompt_token_ids"))
        if not (has_request or usage or has_bodies or custom_id is not None or _COUNT_NAMES & {*map(plain, record)}):
            raise BadRecordError("the record has no messages, input or prompt, and no token counts")
        layers = (response, as_object(record.get("metadata")), as_object(request.get("metadata")), request, record)
        fields = {name: value for layer in layers for name, value in layer.items() if value is not None}
        if isinstance(fields.get("conversation"), dict):
            fields["conversation"] = fields["conversation"].get("id")
        fields["usage"] = usage or (None if has_bodies else record)
        call = Call(line, fields, has_failed=_has_failed(record))
        if custom_id is not None and not (has_request and response):
            call.request_id, call.is_end = str(custom_id), not has_request
        call.reply, call.reply_ids = reply_in(response, bodies.get("response"))
        if stated := embedded(record.get("stated reply")):
            call.reply = stated if isinstance(stated, str) else read_reply(stated)
        if call.reply_ids is None:
            call.reply_ids = token_ids(record.get("output_token_ids"))
        if request.get("system") and isinstance(request.get("prompt"), str):
            request = {"input": request["prompt"]} | request
        prompts: Sequence[Array | str | Chat | None]
        if logged_ids := fields.get("prompt_token_ids") or fields.get("input_ids"):
            prompts = [token_ids(logged_ids)]
        elif first_of(request, "messages", "input") is not None:
            prompts = [self._chat(request, response, call, place)]
        else:
            prompts = prompts_in(request.get("prompt"))
        call.prompt = prompts[0]
        # Usage is summed over the prompts of a call.
        yield from [call] if len(prompts) == 1 else (Call(line, fields | {"usage": None}, prompt) for prompt in prompts)

    def _chat(self, request: Record, response: Record, call: Call, place: str) -> Chat:
        items, system, tools = chat_parts(request)
        chat = read_chat([], system, tools)
        messages = tuple(read_messages(items))
        # Other logs have a `conversation` too, beside whole prompts. The API's own ids start in this way.
        kept_as = str(call.fields.get("conversation")) if "conversation" in request and "input" in request else ""
        if kept_as := kept_as * kept_as.startswith("conv_"):
            messages = self._histories.get(kept_as, ()) + messages
        elif previous := request.get("previous_response_id"):
            if str(previous) not in self._histories:
                self.report.tally(*MISSING_PREVIOUS, place)
            messages = self._histories.get(str(previous), ()) + messages
        if not messages:
            raise BadRecordError("the request has no messages")
        call.breakpoints = find_breakpoints(request, Chat(chat.messages + messages, chat.tools), tools, system, items)
        if call.reply is None and not response and len(messages) > 1 and messages[-1].role == "assistant":
            messages, call.reply = messages[:-1], messages[-1]
            self.report.tally(
                "last-message-as-reply",
                "Records that end in an assistant message, read as one request and its reply "
                "(if each is a whole conversation, give --format sharegpt)",
                place,
            )
        if "input" in request and (kept_as or (response.get("id") and request.get("store") is not False)):
            history = (*messages, call.reply) if isinstance(call.reply, Message) else messages
            history = tuple(self._messages.setdefault(kept, kept) for kept in history)
            self._histories |= {str(name): history for name in (kept_as, response.get("id")) if name}
        if isinstance(call.reply, str):
            call.reply = Message("assistant", call.reply)
        return Chat(chat.messages + messages, chat.tools)


def chat_parts(request: Record) -> tuple[Any, Any, Any]:
    """Its messages, system prompt and tools, in whichever API."""
    items = embedded(request["messages"]) if request.get("messages") is not None else request["input"]
    if request.get("messages") is not None and not isinstance(items, list):
        raise BadRecordError("messages is not a list, or is cut short")
    tools = request.get("tools") or request.get("functions") or as_object(request.get("toolConfig")).get("tools")
    return items, request.get("system") or request.get("instructions"), tools


def _as_bodies(record: Record) -> Record:
    """The request and response that a format names, which a tracer may log as bare messages or text."""
    request, response = embedded(record["request_body"]), whole_response(embedded(record.get("response_body")))
    if isinstance(request, list | str):
        request = {"input": request} if request else {}
    if isinstance(response, list) or "role" in as_object(response):
        response = {"output": response if isinstance(response, list) else [response]} | as_object(response)
    return {"request": _if_chat(request, "input"), "response": _if_chat(response, "output")}


def _if_chat(body: Any, name: str) -> Any:
    """A tracer logs whatever a function took or gave. What is not messages is left for the guard to look at."""
    items = as_object(body).get(name)
    items = [items] if name == "input" and isinstance(items, dict) else items
    is_chat = not isinstance(items, list) or all(as_object(item).keys() & {"role", "type"} for item in items)
    return body if is_chat else body | {name: None}


def _as_nested(record: Record) -> Record:
    """The record as an API has it, from a table that was flattened with dots or has names of its own."""
    nested = dict(record)
    for name, value in record.items():
        *outers, last = name.split(".")
        if synonym := _SYNONYMS.get(plain(name)):
            nested.setdefault(synonym, value)
        elif outers and value is not None:
            holder = nested
            for outer in outers:
                inner = holder[outer] = dict(as_object(holder.get(outer)))
                holder = inner
            holder[last] = embedded(value) if last == "choices" else value
    return nested | {home: whole_response(nested[home]) for home in ("response", "response_body") if home in nested}


def _find(record: Record, homes: tuple[str, ...], names: tuple[str, ...]) -> Record | None:
    """The innermost object that has one of `names`."""
    for home in homes:
        if (inner := as_object(whole_response(record.get(home)))) and (found := _find(inner, homes, names)):
            return found
    return record if first_of(record, *names) is not None else None


def _has_failed(record: Record) -> bool:
    code = as_object(record.get("response")).get("status_code") or record.get("status_code") or record.get("status")
    is_refused = str(code)[:1] in ("4", "5") or code in ("failure", "failed", "error")
    is_unserved = as_object(record.get("result")).get("type") in ("errored", "canceled", "expired")
    return is_refused or is_unserved or bool(record.get("error"))


def reply_in(response: Record, bare: Any = None) -> tuple[Message | str | None, Any]:
    """The first choice, and its token ids if the server returned them."""
    choices = response.get("choices")
    if isinstance(choices, list) and choices and isinstance(choice := choices[0], dict):
        message, text = choice.get("message"), choice.get("text")
        reply = read_reply({"role": "assistant"} | message) if isinstance(message, dict) else text
        return reply if isinstance(reply, Message | str) else None, token_ids(choice.get("token_ids"))
    if isinstance(response.get("output"), list | str):
        return read_reply(response["output"]), None
    for message in (response, as_object(as_object(response.get("output")).get("message")), as_object(bare)):
        if message.get("content") is not None:
            return read_reply({"role": "assistant", "content": message["content"]}), None
    return bare if isinstance(bare, str) and bare and not as_object(bare) else None, None

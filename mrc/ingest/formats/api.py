"""Calls to the OpenAI and Anthropic APIs: bare requests, request and response pairs, and batch files."""

from collections.abc import Iterator, Sequence
from typing import Any

from mrc.ingest.fields import ALIASES, plain
from mrc.ingest.files.report import BadRecordError
from mrc.ingest.job import Reader, ReadJob
from mrc.ingest.records.call import Call, named_fields, prompts_in, token_ids
from mrc.ingest.records.chat import Chat, Message, read_chat, read_messages, read_reply
from mrc.ingest.records.content import Content
from mrc.ingest.records.json_values import Record, as_object, embedded, first_of
from mrc.ingest.records.streamed import whole_response
from mrc.trace.types import Array

# Where logs keep the body of a request, and that of a response.
_REQUEST_HOMES = ("body", "request", "request_body", "params", "kwargs")
_RESPONSE_HOMES = ("response", "response_body", "result", "message", "body")
_PROMPT_NAMES = ("messages", "input", "prompt")
_RESPONSE_NAMES = ("choices", "usage", "output", "stop_reason")
# Top-level names that a spreadsheet or an export may have written in another case.
_OTHER_NAMES = (
    "system tools instructions previous_response_id custom_id url error status metadata prompt_tokens input_tokens "
    "completion_tokens output_tokens cache_read_input_tokens cache_creation_input_tokens call_type cache_hit team_id "
    "api_base model_parameters proxy_server_request startTime completionStartTime endTime attributes"
)
_CANONICAL = {
    plain(name): name
    for name in (*_REQUEST_HOMES, *_RESPONSE_HOMES, *_PROMPT_NAMES, *_RESPONSE_NAMES, *_OTHER_NAMES.split())
}
# What an API calls the fields of rows of prompts.
_STATED = {"system": "system", "messages": "messages", "prompt": "prompt", "reply": "response"}
_API_NAMES = _STATED | {"tokens": "prompt_token_ids", "reply_tokens": "output_token_ids"}
# `text`, `tokens` and `output` mean too many other things here.
_SYNONYMS = {
    alias: name for field, name in _API_NAMES.items() for alias in {*ALIASES[field]} - {"text", "tokens", "output"}
}


class RecordReader(Reader):
    """A format in which each JSON record or table row gives some calls."""

    def read(self, content: Content) -> None:
        self.job.calls.add_all(content, self.all_calls(content))

    def all_calls(self, content: Content) -> Iterator[Call]:
        for batch in content.batches():
            stated = {name: batch.values(field) for field, name in _STATED.items() if field in batch.file.columns}
            for row, record in batch.records():
                record = {_CANONICAL.get(plain(name), name): value for name, value in record.items()}
                record |= {name: values[row] for name, values in stated.items()}
                with batch.guard(row):
                    yield from list(self.calls(record, int(batch.lines[row]), batch.place(row)))

    def calls(self, record: Record, line: int, place: str) -> Iterator[Call]:
        raise NotImplementedError


class OpenAi(RecordReader):
    def __init__(self, job: ReadJob) -> None:
        super().__init__(job)
        # By response id: the conversation that the server keeps for `previous_response_id`.
        self._histories: dict[str, tuple[Message, ...]] = {}
        self._messages: dict[Message, Message] = {}

    @staticmethod
    def matches(content: Content) -> bool:
        sample = content.sample
        marks = ("messages", "custom_id", "choices", "usage.prompt_tokens", "usage.input_tokens")
        nested = [f"{home}.{name}" for home in _REQUEST_HOMES for name in (*_PROMPT_NAMES, "body")]
        beside_input = ["instructions", "previous_response_id", *["model"] * bool(content.json_layout)]
        is_responses_call = sample.has("input") and sample.has_any(*beside_input)
        answered = ("response.usage", "response.choices", "response.usage.prompt_tokens")
        return is_responses_call or sample.has_any(*marks, *nested, *answered)

    def calls(self, record: Record, line: int, place: str) -> Iterator[Call]:
        record = _as_nested(record)
        request = _find(record, _REQUEST_HOMES, _PROMPT_NAMES) or {}
        response = _find(record, _RESPONSE_HOMES, _RESPONSE_NAMES) or {}
        counts = usage_fields(as_object(response.get("usage")) or as_object(record.get("usage")) or record)
        custom_id = record.get("custom_id")
        has_request = bool(request or record.get("prompt_token_ids"))
        if not has_request and not counts and custom_id is None:
            raise BadRecordError("the record has no messages, input or prompt, and no token counts")
        if str(record.get("url")).endswith("/embeddings"):
            self.report.tally("non-generation-calls", "Embedding requests, which use no prefix cache, left out", place)
            return
        layers = (response, as_object(record.get("metadata")), as_object(request.get("metadata")), request, record)
        fields = {name: value for layer in layers for name, value in layer.items() if value is not None}
        call = Call(line, fields | counts, has_failed=_has_failed(record))
        if custom_id is not None and not (has_request and response):
            call.request_id, call.is_end = str(custom_id), not has_request
        call.reply, call.reply_ids = _reply(response, record.get("response"))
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
        yield from [call] if len(prompts) == 1 else (Call(line, fields, prompt) for prompt in prompts)

    def _chat(self, request: Record, response: Record, call: Call, place: str) -> Chat:
        items = embedded(request["messages"]) if request.get("messages") is not None else request["input"]
        if request.get("messages") is not None and not isinstance(items, list):
            raise BadRecordError("messages is not a list, or is cut short")
        system = request.get("system") or request.get("instructions")
        chat = read_chat([], system, request.get("tools") or request.get("functions"))
        messages = tuple(read_messages(items))
        if previous := request.get("previous_response_id"):
            if str(previous) not in self._histories:
                what = "Requests that continue a response which is not earlier in the log"
                self.report.tally("missing-previous-response", what, place)
            messages = self._histories.get(str(previous), ()) + messages
        if not messages:
            raise BadRecordError("the request has no messages")
        if call.reply is None and not response and len(messages) > 1 and messages[-1].role == "assistant":
            messages, call.reply = messages[:-1], messages[-1]
            self.report.tally(
                "last-message-as-reply",
                "Records that end in an assistant message, read as one request and its reply "
                "(if each is a whole conversation, give --format sharegpt)",
                place,
            )
        if "input" in request and response.get("id") and request.get("store") is not False:
            history = (*messages, call.reply) if isinstance(call.reply, Message) else messages
            self._histories[str(response["id"])] = tuple(self._messages.setdefault(kept, kept) for kept in history)
        if isinstance(call.reply, str):
            call.reply = Message("assistant", call.reply)
        return Chat(chat.messages + messages, chat.tools)


class Anthropic(OpenAi):
    """Read like OpenAI's calls, from which a minimal request cannot be told."""

    @staticmethod
    def matches(content: Content) -> bool:
        sample = content.sample
        marks = ("request.system", "params.messages", "result.message", "stop_reason", "response.stop_reason")
        cached = (f"{home}cache_read_input_tokens" for home in ("", "usage.", "response.usage."))
        return (sample.has("messages") and sample.has("system")) or sample.has_any(*marks, *cached)


def usage_fields(usage: Record) -> Record:
    """Token counts from a usage object of either API. Anthropic's `input_tokens` leaves out what was cached."""
    details = as_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    cached = (details.get("cached_tokens"), usage.get("cache_read_input_tokens"), usage.get("prompt_cache_hit_tokens"))
    input_tokens = usage.get("prompt_tokens")
    if input_tokens is None:
        input_tokens = usage.get("input_tokens")
        parts = [usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")]
        if input_tokens is not None and any(parts):
            try:
                input_tokens = sum(float(part or 0) for part in (input_tokens, *parts))
            except (TypeError, ValueError) as error:
                raise BadRecordError(f"a token count is not a number: {error}") from error
    return named_fields(
        input_tokens=input_tokens,
        output_tokens=usage.get("completion_tokens", usage.get("output_tokens")),
        cached_tokens=next((count for count in cached if count is not None), None),
    )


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
        if (inner := as_object(record.get(home))) and (found := _find(inner, homes, names)):
            return found
    return record if first_of(record, *names) is not None else None


def _has_failed(record: Record) -> bool:
    code = as_object(record.get("response")).get("status_code") or record.get("status_code") or record.get("status")
    is_refused = str(code)[:1] in ("4", "5") or code in ("failure", "failed", "error")
    is_unserved = as_object(record.get("result")).get("type") in ("errored", "canceled", "expired")
    return is_refused or is_unserved or bool(record.get("error"))


def _reply(response: Record, bare: Any) -> tuple[Message | str | None, Any]:
    """The first choice, and its token ids if the server returned them."""
    choices = response.get("choices")
    if isinstance(choices, list) and choices and isinstance(choice := choices[0], dict):
        message, text = choice.get("message"), choice.get("text")
        reply = read_reply({"role": "assistant"} | message) if isinstance(message, dict) else text
        return reply if isinstance(reply, Message | str) else None, token_ids(choice.get("token_ids"))
    if isinstance(response.get("output"), list | str):
        return read_reply(response["output"]), None
    for message in (response, as_object(bare)):
        if message.get("content") is not None:
            return read_reply({"role": "assistant", "content": message["content"]}), None
    return bare if isinstance(bare, str) and bare and not as_object(bare) else None, None

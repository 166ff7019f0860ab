"""Calls into the request log: their prompts encoded, and the two records of one request joined."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

from mrc.ingest.options import ReadOptions
from mrc.ingest.records.batch import RecordBatch
from mrc.ingest.records.call import Call, call_batches
from mrc.ingest.records.chat import ATTACHMENT_MARK, PLAIN_END, PLAIN_REPLY_START, UNKNOWN_ATTACHMENT, Chat, Message
from mrc.ingest.records.content import Content
from mrc.ingest.trace.prompt_stores import TextPrompts, TokenPrompts
from mrc.ingest.trace.requests import PromptStore, RequestLog
from mrc.ingest.trace.tokenizer import Tokenizer
from mrc.trace.columns import common_length
from mrc.trace.types import Array

# As much text as an image has tokens, or the words before it would be scaled up to fill the logged count.
_IMAGE_BYTES = 4000
# Text that no prompt goes on with.
_UNLIKE = "\x00"


class _Encoded(NamedTuple):
    store: PromptStore
    symbols: Array
    #: How many of them are tools and system prompt.
    system_length: int = 0
    #: The symbols before each breakpoint, its position and its TTL.
    breakpoints: tuple[tuple[int, int, float | None], ...] = ()


class CallLog:
    """A prompt goes into the tree at once, so that only row numbers wait for a request's other record."""

    def __init__(
        self, log: RequestLog, options: ReadOptions, alter: Callable[[Array, int], tuple[Array, int]] | None
    ) -> None:
        self._log, self._options, self._alter = log, options, alter
        self._tokens, self._text = log.store(TokenPrompts), log.store(TextPrompts)
        # By (request id, whether the record was the end): the rows that lack the other record, and their files.
        self._waiting: dict[tuple[str, bool], list[tuple[int, object]]] = {}
        self._early_replies: dict[int, Call] = {}
        self._attachments = count()

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self._options.tokenizer, self._log.report) if self._options.tokenizer else None

    def add_all(self, content: Content, calls: Iterable[Call], time_unit: str | None = None) -> Array:
        """Returns each call's row, or -1 if it was rejected."""
        rows = [self.add(batch, group) for batch, group in call_batches(content, calls, time_unit)]
        return np.concatenate([np.empty(0, np.int64), *rows])

    def add(self, batch: RecordBatch, calls: list[Call]) -> Array:
        """`batch` holds the fields of `calls`, row for row."""
        columns = self._log.read_fields(batch, needs_length=False)
        prompts = self._encode_prompts(batch, calls)
        if self._options.lengths_only:
            counted = [len(call.prompt) if isinstance(call.prompt, np.ndarray) else np.nan for call in calls]
            logged = columns.get("input_tokens", np.nan)
            columns["input_tokens"] = np.where(np.isnan(logged), counted, logged)
        columns["is_call"] = np.ones(len(calls))
        columns["has_failed"] = np.array([1 if call.has_failed else np.nan for call in calls])
        columns["is_chat"] = np.array([1 if isinstance(call.prompt, Chat) else np.nan for call in calls])
        roles = [call.prompt.last_role if isinstance(call.prompt, Chat) else None for call in calls]
        if any(roles):
            columns.setdefault("after_tool_result", np.array([role and role == "tool" for role in roles], np.float64))
        rows = self._rows_for(batch, calls, columns)
        self._insert_prompts({int(rows[at]): (prompt, columns["space"][at]) for at, prompt in prompts.items()})
        self._insert_replies(batch, calls, rows)
        return rows

    def _encode_prompts(self, batch: RecordBatch, calls: list[Call]) -> dict[int, _Encoded]:
        prompts = {}
        for at, call in enumerate(calls):
            if batch.ok[at] and call.prompt is not None and not self._options.lengths_only:
                with batch.guard(at):
                    store, logged, system_length, _ = self._encode(call.prompt, batch.place(at))
                    symbols, system_length = (
                        self._alter(logged, system_length) if self._alter else (logged, system_length)
                    )
                    # What an alteration adds or takes lies early, before the breakpoints that matter.
                    added = len(symbols) - len(logged)
                    marks = tuple(
                        (max(0, self._depth_of(mark.prefix, logged) + added), mark.position, mark.ttl_s)
                        for mark in call.breakpoints
                    )
                    prompts[at] = _Encoded(store, symbols, system_length, marks)
        return prompts

    def _depth_of(self, prefix: Chat, symbols: Array) -> int:
        """Where `prefix` ends in the prompt, before the markers that close it, which depend on what follows."""
        *earlier, last = prefix.messages or [Message("system")]
        cut = Chat((*earlier, last if last.tool_calls else last._replace(text=last.text + _UNLIKE)), prefix.tools)
        head = self._tokenizer.encode_prompt(cut) if self._tokenizer else _utf8(cut.plain_text())
        return common_length(head, symbols)

    def _encode(self, prompt: Array | str | Chat, place: str) -> _Encoded:
        if isinstance(prompt, np.ndarray):
            return _Encoded(self._tokens, prompt)
        tokenizer = self._tokenizer
        if isinstance(prompt, str):
            symbols = tokenizer.encode_prompt(prompt) if tokenizer else _utf8(prompt)
            return _Encoded(self._tokens if tokenizer else self._text, symbols)
        if any(UNKNOWN_ATTACHMENT in message.text for message in prompt.messages):
            prompt = self._with_unique_attachments(prompt, place)
        if tokenizer is None:
            preamble = _utf8(prompt.preamble().plain_text())
            return _Encoded(self._text, _utf8(prompt.plain_text() + PLAIN_REPLY_START), len(preamble))
        ids = tokenizer.encode_prompt(prompt)
        if any(ATTACHMENT_MARK in message.text for message in prompt.messages):
            what = "Requests with images or files, each of which counts as only a few tokens"
            self._log.report.tally("attachments-undercounted", what, place)
        return _Encoded(self._tokens, ids, tokenizer.preamble_tokens(prompt.preamble()))

    def _with_unique_attachments(self, chat: Chat, place: str) -> Chat:
        what = "Requests with an image that LiteLLM logged by its size alone, taken to share nothing from there on"
        self._log.report.tally("images-not-logged", what, place)
        unique = f"{next(self._attachments)}{UNKNOWN_ATTACHMENT}".ljust(0 if self._tokenizer else _IMAGE_BYTES)
        messages = (each._replace(text=each.text.replace(UNKNOWN_ATTACHMENT, unique)) for each in chat.messages)
        return Chat(tuple(messages), chat.tools)

    def _rows_for(self, batch: RecordBatch, calls: list[Call], columns: dict[str, Array]) -> Array:
        """A new row for each call, or else the row of its request's other record, which it completes."""
        log, file = self._log, batch.file.source.order
        rows, is_new, next_row = np.full(len(calls), -1), batch.ok.copy(), len(log)
        for at in np.flatnonzero(batch.ok).tolist():
            request_id, is_end = calls[at].request_id, calls[at].is_end
            if request_id is not None and (others := self._waiting.get((request_id, not is_end))):
                rows[at], is_new[at] = others.pop(0)[0], False
                if not others:
                    del self._waiting[request_id, not is_end]
                continue
            rows[at], next_row = next_row, next_row + 1
            if request_id is not None:
                # An id that a file uses again belongs to a new request. Other files may use the same ids.
                earlier = [entry for entry in self._waiting.get((request_id, is_end), ()) if entry[1] != file]
                self._waiting[request_id, is_end] = [*earlier, (int(rows[at]), file)]
        log.add(batch, columns, is_new)
        joined = np.flatnonzero(batch.ok & ~is_new)
        is_end_record = np.array([calls[at].is_end for at in joined], bool)
        for name, values in columns.items():
            old, new = log[name][rows[joined]], values[joined]
            log[name][rows[joined]] = np.where(np.isnan(old) | (~is_end_record & ~np.isnan(new)), new, old)
        return rows

    def _insert_prompts(self, prompts: dict[int, tuple[_Encoded, float]]) -> None:
        for store in (self._tokens, self._text):
            fresh = {
                row: (symbols, system_length, space)
                for row, ((wanted, symbols, system_length, _), space) in prompts.items()
                if wanted is store and np.isnan(self._log["store"][row])
            }
            if fresh:
                rows = np.array(list(fresh))
                self._log["space"][rows] = [space for _, _, space in fresh.values()]
                if "path" not in self._log.report.origins:
                    self._log.report.note_origin("path", "the logged text" if store is self._text else "the token ids")
                self._log["is_text"][rows] = store is self._text
                self._log["has_system"][rows] = [length > 0 for _, length, _ in fresh.values()]
                systems = [symbols[:length] for symbols, length, _ in fresh.values()]
                store.insert_in_parts(rows, systems, [symbols[length:] for symbols, length, _ in fresh.values()])
                encoded = (prompts[row][0] for row in fresh)
                marks = [[(each.symbols[:depth], *rest) for depth, *rest in each.breakpoints] for each in encoded]
                store.mark(rows, marks)

    def _insert_replies(self, batch: RecordBatch, calls: list[Call], rows: Array) -> None:
        log = self._log
        replies: dict[PromptStore, dict[int, Array]] = defaultdict(dict)
        for at, row in enumerate(rows.tolist()):
            call = self._early_replies.pop(row, calls[at])
            if row < 0 or (call.reply is None and call.reply_ids is None):
                continue
            if call.reply_ids is not None and np.isnan(log["output_tokens"][row]):
                log["output_tokens"][row] = len(call.reply_ids)
            if not np.isnan(log["store"][row]):
                store = self._tokens if log["store"][row] == self._tokens.number else self._text
                with batch.guard(at):
                    if (symbols := self._encode_reply(call, store)) is not None:
                        replies[store][row] = symbols
                    elif call.reply and batch.ok[at]:
                        what = (
                            "Replies logged as text beside prompts of token ids. Give --tokenizer, or they are misses"
                        )
                        log.report.tally("replies-without-ids", what, batch.place(at))
            elif call.request_id is not None and not self._options.lengths_only:
                self._early_replies[row] = Call(call.line, reply=call.reply, reply_ids=call.reply_ids)
        for taker, by_row in replies.items():
            taker.extend(np.array(list(by_row)), list(by_row.values()))

    def _encode_reply(self, call: Call, store: PromptStore) -> Array | None:
        if store is self._tokens and call.reply_ids is not None:
            return call.reply_ids
        if call.reply is None:
            return None
        if store is self._tokens:
            return self._tokenizer.encode_reply(call.reply) if self._tokenizer else None
        return _utf8(call.reply.body() + PLAIN_END if isinstance(call.reply, Message) else call.reply)

    def finish(self) -> None:
        log = self._log
        is_uncounted = (log["is_call"] == 1) & ~(log["input_tokens"] > 0)
        failed, empty = is_uncounted & (log["has_failed"] == 1), is_uncounted & np.isnan(log["store"])
        log.drop("failed-requests", "Failed requests that no model served", np.flatnonzero(failed))
        log.drop("empty-records", "Records with no prompt and no token count", np.flatnonzero(empty))


def _utf8(text: str) -> Array:
    return np.frombuffer(text.encode(errors="replace"), np.uint8)

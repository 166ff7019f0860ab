"""Whole conversations, as in ShareGPT. Each turn of the user or a tool is a request with all that came before it."""

from collections.abc import Iterator

import numpy as np

from mrc.ingest.files.report import BadRecordError, shown
from mrc.ingest.formats.api import RecordReader
from mrc.ingest.records.call import Call, named_fields
from mrc.ingest.records.chat import Chat, read_chat
from mrc.ingest.records.content import Content
from mrc.ingest.records.json_values import Record, embedded
from mrc.trace.caveats import ONE_AT_A_TIME

_NAMES = ("conversations", "conversation", "messages")


class ShareGpt(RecordReader):
    _conversations = 0

    @staticmethod
    def matches(content: Content) -> bool:
        firsts = content.sample.values("conversation")[:1]
        return content.sample.has("conversations") or any(isinstance(turns, list) for turns in firsts)

    def calls(self, record: Record, line: int, place: str) -> Iterator[Call]:
        lists = (embedded(value) for name, value in record.items() if name.strip().lower() in _NAMES)
        turns = next((turns for turns in lists if isinstance(turns, list)), None)
        if turns is None:
            raise BadRecordError("the record has no list of conversations")
        chat = read_chat(turns, record.get("system"), record.get("tools"))
        roles = {message.role for message in chat.messages}
        if "assistant" not in roles and (unknown := roles - {"system", "user", "tool"}):
            raise BadRecordError(f"no turn is from gpt or assistant, and the speaker {shown(min(unknown))} is unknown")
        self._conversations += 1
        fields = record | named_fields(conversation=f"sharegpt {self._conversations}")
        for count, (message, following) in enumerate(zip(chat.messages, (*chat.messages[1:], None), strict=False), 1):
            if message.role not in ("assistant", "system") and (following is None or following.role == "assistant"):
                yield Call(line, fields, Chat(chat.messages[:count], chat.tools), following)

    def finish(self) -> None:
        if self._conversations > 1 and np.isnan(self.job.requests["time_s"]).all():
            self.report.warn(ONE_AT_A_TIME.code, ONE_AT_A_TIME)

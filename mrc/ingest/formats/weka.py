"""WEKA's kv-cache-tester traces: one JSON document per conversation, with times from its own start."""

from collections.abc import Iterator
from typing import Any

import msgspec

from mrc.ingest.job import Reader
from mrc.ingest.records.batch import RecordBatch, as_label
from mrc.ingest.records.clock import with_times
from mrc.ingest.records.content import Content
from mrc.ingest.records.json_values import Record, decode_as
from mrc.trace.caveats import NO_COMMON_CLOCK


class _WekaEntry(msgspec.Struct):
    """A request, or a sub-agent with requests of its own."""

    t: float
    type: str = ""
    model: str | None = None
    input_tokens: Any = msgspec.field(default=None, name="in")
    out: Any = None
    ttft: Any = None
    hash_ids: msgspec.Raw = msgspec.Raw(b"null")
    requests: "list[_WekaEntry]" = []


_decode_entries = msgspec.json.Decoder(list[_WekaEntry], strict=False).decode


class Weka(Reader):
    _conversations = 0

    @staticmethod
    def matches(content: Content) -> bool:
        return bool(content.json_layout) and content.sample.has("requests") and b'"hash_ids"' in content.head

    def read(self, content: Content) -> None:
        for documents in content.batches():
            columns = documents.cells("requests"), documents.values("block_size"), documents.values("hash_id_scope")
            stated = documents.stated()
            for row, (entries, block_size, id_scope) in enumerate(zip(*columns, strict=True)):
                self._conversations += 1
                common = {"conversation": self._conversations, "block_size": block_size} | stated[row]
                requests = []
                with documents.guard(row):
                    decoded = decode_as(_decode_entries, entries, "in requests")
                    requests = [common | request for request in _requests(decoded, 0)]
                is_local = self.job.id_scope(content, is_local=as_label(id_scope) != "global") is not None
                scope, lines = self._conversations if is_local else None, [documents.lines[row]] * len(requests)
                for batch in with_times([RecordBatch(content.file, lines, requests)], "s"):
                    self.job.hashed.add(batch, "weka", scope=scope, usual_block_tokens=64)

    def finish(self) -> None:
        if self._conversations > 1:
            self.report.warn(NO_COMMON_CLOCK.code, NO_COMMON_CLOCK)


def _requests(entries: list[_WekaEntry], start_s: float) -> Iterator[Record]:
    for entry in entries:
        if entry.type == "subagent":
            yield from _requests(entry.requests, start_s + entry.t)
        else:
            yield {
                "time_s": start_s + entry.t,
                "model": entry.model,
                "input_tokens": entry.input_tokens,
                "output_tokens": entry.out,
                "ttft_s": entry.ttft,
                "hash_ids": entry.hash_ids,
            }

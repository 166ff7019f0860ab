"""NVIDIA Dynamo's request traces. Events come in order of completion, bare or inside `timestamp` and `event`."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from mrc.ingest.files.report import BadRecordError
from mrc.ingest.job import Reader, incomplete_prompts
from mrc.ingest.records.batch import RecordBatch
from mrc.ingest.records.content import Content
from mrc.ingest.records.json_values import Record, decode_as


class _Worker(msgspec.Struct):
    prefill_worker_id: Any = None
    decode_worker_id: Any = None


class _Request(msgspec.Struct):
    model: Any = None
    input_tokens: Any = None
    output_tokens: Any = None
    cached_tokens: Any = None
    ttft_ms: Any = None
    request_received_ms: Any = None
    total_time_ms: Any = None
    worker: _Worker | None = None
    replay: dict[str, msgspec.Raw] | None = None


class _DynamoEvent(msgspec.Struct):
    event_type: str
    event_time_unix_ms: Any = None
    agent_context: dict[str, Any] | None = None
    request: _Request | None = None


_decode_event = msgspec.json.Decoder(_DynamoEvent).decode


class Dynamo(Reader):
    _has_hashes = False
    _first_without_hashes: str | None = None

    @staticmethod
    def matches(content: Content) -> bool:
        has_events = bool(content.json_layout) and content.sample.has_any("event", "event_type")
        return has_events and b'"dynamo.' in content.head

    def read(self, content: Content) -> None:
        for events in content.batches():
            requests = list(_requests(events))
            batch = RecordBatch(content.file, [line for line, _ in requests], [request for _, request in requests])
            received_ms = batch.numbers("request_received_ms")
            ended_ms = batch.numbers("event_time_unix_ms") - np.nan_to_num(batch.numbers("total_time_ms"))
            batch.seconds = np.where(np.isnan(received_ms), ended_ms, received_ms) / 1000
            batch.require(np.isnan(batch.seconds), "request_received_ms")
            is_hashed = np.array(["input_sequence_hashes" in request for _, request in requests], bool)
            if is_hashed.any():
                self._has_hashes = True
                self.job.hashed.add(batch.select(is_hashed), "dynamo", scope=self.job.id_scope(content))
            if not is_hashed.all():
                self._add_without_hashes(batch.select(~is_hashed))

    def _add_without_hashes(self, batch: RecordBatch) -> None:
        log = self.job.requests
        self._first_without_hashes = self._first_without_hashes or batch.place(0)
        rows = log.add(batch, log.read_fields(batch, needs_length=False))
        log.drop("empty-records", "Requests with no hashes and no length", rows[np.isnan(log["input_tokens"][rows])])

    def finish(self) -> None:
        if self._first_without_hashes and not self._has_hashes and not self.options.lengths_only:
            problem, remedy = "no request has replay hashes", "Run Dynamo with DYN_REQUEST_TRACE=1."
            raise incomplete_prompts(self._first_without_hashes, problem, remedy, has_counts=True)


def _requests(events: RecordBatch) -> Iterator[tuple[int, Record]]:
    lines, stated = events.lines.tolist(), events.stated() if events.file.columns else None
    for row, wrapped in enumerate(events.cells("event")):
        # `guard` would cost as much as decoding a short event.
        try:
            if request := _request(wrapped or events.rows[row]):
                yield lines[row], request | stated[row] if stated else request
        except (BadRecordError, RecursionError) as error:
            events.reject_row(row, error)


def _request(fields: Any) -> Record | None:
    event = decode_as(_decode_event, fields, "not a Dynamo event")
    if event.event_type != "request_end":
        return None
    if event.request is None:
        raise BadRecordError("the request_end event has no request")
    worker = event.request.worker or _Worker()
    return {
        **msgspec.structs.asdict(event.request),
        **(event.request.replay or {}),
        "input_tokens": (event.request.replay or {}).get("input_length") or event.request.input_tokens,
        "event_time_unix_ms": event.event_time_unix_ms,
        "conversation": (event.agent_context or {}).get("session_id"),
        "node": worker.decode_worker_id if worker.prefill_worker_id is None else worker.prefill_worker_id,
        "worker": None,
    }

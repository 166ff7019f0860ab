"""NVIDIA Dynamo's request traces. Events come in order of completion, bare or inside `timestamp` and `event`."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from mrc.ingest.batch import Batch
from mrc.ingest.call import no_true_curve
from mrc.ingest.content import Content
from mrc.ingest.job import Job, Reader
from mrc.ingest.json_records import Record, as_object

_REQUEST_END = (msgspec.Raw(b'"request_end"'), "request_end")
_KEPT = ("model", "input_tokens", "output_tokens", "cached_tokens", "ttft_ms", "request_received_ms", "total_time_ms")


class Dynamo(Reader):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._has_hashes = False
        self._first_without_hashes: str | None = None

    @staticmethod
    def matches(content: Content) -> bool:
        return b'"dynamo.' in content.head and any(map(content.sample.has, ("event.event_type", "event_type")))

    def read(self, content: Content) -> None:
        from mrc.ingest.hashed import HashedPrompts

        log = self.job.requests
        for events in content.batches():
            requests = list(_requests(events))
            batch = Batch(content.file, [line for line, _ in requests], [request for _, request in requests])
            received_ms = batch.numbers("request_received_ms")
            ended_ms = batch.numbers("event_time_unix_ms") - np.nan_to_num(batch.numbers("total_time_ms"))
            batch.seconds = np.where(np.isnan(received_ms), ended_ms, received_ms) / 1000
            batch.require(np.isnan(batch.seconds), "request_received_ms")
            is_hashed = np.array(["input_sequence_hashes" in request for _, request in requests], bool)
            if is_hashed.any():
                self._has_hashes = True
                log.store(HashedPrompts).add(batch.select(is_hashed), "dynamo", scope=self.job.id_scope(content))
            if not is_hashed.all():
                self._add_without_hashes(batch.select(~is_hashed))

    def _add_without_hashes(self, batch: Batch) -> None:
        log = self.job.requests
        self._first_without_hashes = self._first_without_hashes or batch.place(0)
        rows = log.add(batch, log.read_fields(batch, needs_length=False))
        log.drop(rows[np.isnan(log["input_tokens"][rows])], "Requests with no hashes and no length, left out")

    def finish(self) -> None:
        if self._first_without_hashes and not self._has_hashes and not self.job.options.lengths_only:
            remedy = "Run Dynamo with DYN_REQUEST_TRACE=1."
            raise no_true_curve(self._first_without_hashes, "no request has replay hashes", remedy, has_counts=True)


def _requests(events: Batch) -> Iterator[tuple[int, Record]]:
    rows: Any = events.rows if isinstance(events.rows, list) else events.rows.to_pylist()
    for row, (line, record) in enumerate(zip(events.lines.tolist(), rows, strict=True)):
        event = as_object(record.get("event")) or record
        if event.get("event_type") is None:
            events.reject(np.arange(len(events)) == row, lambda _: "event_type is missing")
        if event.get("event_type") not in _REQUEST_END:
            continue
        request = as_object(event.get("request"))
        worker, context = as_object(request.get("worker")), as_object(event.get("agent_context"))
        yield (
            line,
            record
            | {name: request.get(name) for name in _KEPT}
            | as_object(request.get("replay"))
            | {
                "event_time_unix_ms": event.get("event_time_unix_ms"),
                "conversation": context.get("session_id"),
                "node": worker.get("prefill_worker_id") or worker.get("decode_worker_id"),
            },
        )

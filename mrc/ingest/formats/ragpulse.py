"""RAGPulse: each prompt is five lists of chunks, and side files give the length of every chunk."""

from pathlib import Path

import numpy as np

from mrc.ingest.files.sources import open_sources
from mrc.ingest.job import Reader, ReadJob
from mrc.ingest.paths import side_files
from mrc.ingest.records.clock import with_times
from mrc.ingest.records.content import Content
from mrc.trace.types import Array

# In the order of a prompt: each list's name, and the name of the id in its side file.
_PARTS = {
    "sys_prompt": "sys_prompt_id",
    "passages_ids": "passage_id",
    "history": "history_id",
    "web_search": "web_search_id",
    "user_input": "user_input_id",
}
_WEEK_S = 7 * 86400


class RagPulse(Reader):
    def __init__(self, job: ReadJob) -> None:
        super().__init__(job)
        self._traces: list[Path] = []
        self._parts_with_lengths: set[int] = set()

    @staticmethod
    def matches(content: Content) -> bool:
        sample = content.sample
        is_trace = b'"sys_prompt"' in content.head[:4096] and sample.has("hash_ids.sys_prompt")
        return is_trace or (sample.has("token_length") and sample.has_any(*_PARTS.values()))

    def read(self, content: Content) -> None:
        from mrc.ingest.trace.prompt_stores import ChunkedPrompts

        self._prompts = self.job.requests.store(ChunkedPrompts)
        (self._read_lengths if content.sample.has("token_length") else self._read_requests)(content)

    def _read_lengths(self, content: Content) -> None:
        for part, name in enumerate(_PARTS.values()):
            if content.sample.has(name):
                self._parts_with_lengths.add(part)
                for batch in content.batches():
                    ids = batch.counts(name, is_required=True)
                    tokens = batch.counts("token_length", 2**24, is_required=True)
                    self._prompts.add_lengths(_symbols(part, ids[batch.ok]), tokens[batch.ok])
                return

    def _read_requests(self, content: Content) -> None:
        from mrc.ingest.records.hashes import parse_hashes

        log, first_row = self.job.requests, len(self.job.requests)
        self._traces.append(Path(content.name))
        for batch in with_times(content.batches(), "s"):
            columns = log.read_fields(batch, needs_length=True)
            lists = []
            for part, name in enumerate(_PARTS):
                ids, offsets = parse_hashes(batch, f"hash_ids.{name}")
                lists.append(np.split(_symbols(part, ids), offsets[1:-1]))
            prompts = [parts for parts, is_sound in zip(zip(*lists, strict=True), batch.ok, strict=True) if is_sound]
            systems, rests = [parts[0] for parts in prompts], [np.concatenate(parts[1:]) for parts in prompts]
            self._prompts.insert_in_parts(log.add(batch, columns), systems, rests, self.job.id_scope(content))
        self._join_weeks(log["time_s"][first_row:], content.name)

    def _join_weeks(self, time_s: Array, name: str) -> None:
        """The clock starts again each week. That shows only while the rows are in their logged order."""
        drops_s = -np.diff(time_s, prepend=time_s[:1])
        restarts = drops_s > _WEEK_S / 2
        if restarts.any() and np.count_nonzero(drops_s > 0) <= restarts.sum() + len(time_s) // 100:
            time_s += _WEEK_S * np.cumsum(restarts)
            self.report.warn(
                "clock-restart",
                f"{name}: the clock starts again after row {restarts.argmax():,}. "
                f"The rows from there on are taken to be a week later.",
            )
        elif (drops_s > 0).any():
            mixed = f"{name}: the rows are not in time order, so those of different weeks cannot be told apart."
            self.report.warn("weeks-mixed", mixed)

    def finish(self) -> None:
        if len(self._parts_with_lengths) == len(_PARTS):
            return
        for path in (side for trace in self._traces for side in side_files(trace)):
            for source in open_sources(path, 0, None, lambda _: None):
                self._read_lengths(Content(source, self.options, self.report))


def _symbols(part: int, ids: Array) -> Array:
    """Each list numbers its chunks by itself."""
    return np.asarray(ids.astype(np.uint64) * np.uint64(len(_PARTS)) + np.uint64(part))

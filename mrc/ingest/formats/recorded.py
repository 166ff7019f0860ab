"""The folder that `mrc record` writes."""

from typing import NamedTuple

import msgspec
import numpy as np

from mrc.errors import MrcError
from mrc.ingest.files.report import BadRecordError
from mrc.ingest.formats.api import MISSING_PREVIOUS
from mrc.ingest.formats.declared import Declared
from mrc.ingest.job import ReadJob
from mrc.ingest.records.batch import RecordBatch
from mrc.ingest.records.json_values import decode_as
from mrc.ingest.records.prefixes import HASH, PIECE_BYTES, VERSION, Prefixes, piece_bytes
from mrc.ingest.trace.prompt_stores import PIECE_LENGTH_BITS, PiecePrompts
from mrc.trace.schema import MOST_BREAKPOINTS
from mrc.trace.types import Array

_decode_prefixes = msgspec.json.Decoder(Prefixes, strict=False).decode
_decode_counts = msgspec.json.Decoder(dict[str, int], strict=False).decode


class _Prompt(NamedTuple):
    row: int
    stored: Prefixes
    #: Of the prompt and the reply, as `PiecePrompts` takes them.
    pieces: Array

    def within(self, depth_bytes: int | None) -> int:
        """How many whole pieces end up to there."""
        return int(np.searchsorted(np.cumsum(PiecePrompts.lengths(self.pieces)), depth_bytes or 0, "right"))


class Recorded(Declared):
    def __init__(self, job: ReadJob) -> None:
        super().__init__(job)
        self._keys: set[str | None] = set()
        # Those that the server keeps or continues. An earlier turn may be in another process's file.
        self._stateful: list[_Prompt] = []

    def are_calls(self, batch: RecordBatch) -> Array:
        if (is_newer := batch.numbers(".mrc_record") > VERSION).any():
            raise MrcError(f"{batch.place(int(is_newer.argmax()))}: a later mrc recorded this. Upgrade to read it.")
        for row in np.flatnonzero(batch.is_given(".unrecorded")).tolist():
            with batch.guard(row):
                counts = decode_as(_decode_counts, batch.cells(".unrecorded")[row], "unrecorded holds no counts")
                for reason, count in counts.items():
                    what = f"Requests that were served but not recorded ({reason[:40]}), which lowers the hit rate"
                    self.report.tally("unrecorded-requests", what, batch.place(row), count)
        return super().are_calls(batch)

    def add(self, batch: RecordBatch) -> None:
        log = self.job.requests
        columns = log.read_fields(batch, needs_length=False)
        prompts = {}
        for row, cell in enumerate(batch.cells(".prefixes") if batch.has(".prefixes") else [None] * len(batch)):
            with batch.guard(row):
                prompts[row] = _read(cell)
        self._keys.update(batch.labels(".key_id")[1])
        is_uncounted = np.isnan(columns.get("input_tokens", np.full(len(batch), np.nan)))
        if self.options.lengths_only:
            batch.ok &= batch.leave_out(is_uncounted, "calls-without-usage", "Calls without usage")
        else:
            what = "Calls without usage, as in streams without --stream-usage, whose tokens are estimated"
            batch.tally(is_uncounted, "calls-without-usage", what)
        kept = np.flatnonzero(batch.ok).tolist()
        rows = log.add(batch, columns).tolist()
        if not self.options.lengths_only:
            found = [_Prompt(row, *prompts[at]) for row, at in zip(rows, kept, strict=True)]
            self._stateful += [prompt for prompt in found if prompt.stored.continues or prompt.stored.kept_as]
            self._insert([prompt for prompt in found if not prompt.stored.continues])

    def _insert(self, prompts: list[_Prompt]) -> None:
        if not prompts:
            return
        log, store = self.job.requests, self.job.requests.store(PiecePrompts)
        rows, systems, rests, replies, marks = np.array([prompt.row for prompt in prompts]), [], [], [], []
        for prompt in prompts:
            stored, pieces = prompt.stored, prompt.pieces
            system, end = prompt.within(stored.system_bytes), prompt.within(stored.prompt_bytes)
            systems.append(pieces[:system])
            rests.append(pieces[system:end])
            replies.append(pieces[end:])
            marks.append([(pieces[: prompt.within(depth)], *rest) for depth, *rest in stored.marks[-MOST_BREAKPOINTS:]])
        store.insert_in_parts(rows, systems, rests)
        store.extend(rows, replies)
        store.mark(rows, marks)
        log["prompt_bytes"][rows] = [prompt.stored.prompt_bytes for prompt in prompts]
        log["is_chat"][rows] = [prompt.stored.system_bytes is not None for prompt in prompts]
        self.report.note_origin("path", "the hashes of prefixes")

    def finish(self) -> None:
        log, histories = self.job.requests, dict[str, Array]()
        for prompt in sorted(self._stateful, key=lambda prompt: log["time_s"][prompt.row]):
            if name := prompt.stored.continues:
                if name not in histories:
                    log.tally(*MISSING_PREVIOUS, np.array([prompt.row]))
                prompt = _after(prompt, histories.get(name, prompt.pieces[:0]))
                self._insert([prompt])
            histories |= dict.fromkeys(
                prompt.stored.kept_as, prompt.pieces[prompt.within(prompt.stored.system_bytes) :]
            )
        if len(self._keys) > 1:
            self.report.warn(
                "several-keys",
                f"The records were hashed with {len(self._keys)} keys, and those of different keys share nothing. "
                "Give every recorder the same --key.",
            )


def _read(cell: object) -> tuple[Prefixes, Array]:
    stored = decode_as(_decode_prefixes, cell, "prefixes is not as mrc records it")
    count = sum(-(-length // PIECE_BYTES) for length in stored.part_bytes)
    is_in_order = (stored.system_bytes or 0) <= stored.prompt_bytes <= sum(stored.part_bytes)
    if count * HASH.itemsize != len(stored.hashes) or not is_in_order:
        raise BadRecordError("the lengths in prefixes do not fit its hashes")
    hashes = np.frombuffer(stored.hashes, HASH).astype(np.int64)
    return stored, (hashes << PIECE_LENGTH_BITS | piece_bytes(stored.part_bytes)).astype(np.uint64)


def _after(prompt: _Prompt, history: Array) -> _Prompt:
    """With the history between its system prompt and its own messages."""
    stored, system = prompt.stored, prompt.within(prompt.stored.system_bytes)
    added = int(PiecePrompts.lengths(history).sum())
    marks = [(depth + added * (depth > (stored.system_bytes or 0)), at, ttl_s) for depth, at, ttl_s in stored.marks]
    stored = msgspec.structs.replace(stored, prompt_bytes=stored.prompt_bytes + added, marks=marks)
    return _Prompt(prompt.row, stored, np.insert(prompt.pieces, system, history))

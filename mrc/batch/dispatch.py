"""Hands the missing cells to threads or a cluster, and saves each as it finishes."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Protocol

from mrc.batch.cell_runner import Finished
from mrc.batch.cells import Cell
from mrc.batch.store import Store
from mrc.errors import MrcError
from mrc.results import Row

#: Called with the number of finished and of all cells, and a line on what has just happened.
Progress = Callable[[int, int, str], None]
_POLL_S = 1.0


class Pool(Protocol):
    def room(self) -> int:
        """How many cells to have under way."""

    def submit(self, cell: Cell) -> Future[Finished]: ...

    def forget(self, source_digest: str) -> None:
        """No cell of this trace is under way or next."""


@dataclass
class Harvest:
    """Both by key."""

    records: dict[str, Row] = field(default_factory=dict)
    failures: dict[str, Finished] = field(default_factory=dict)
    ran: int = 0
    trace_loads: int = 0


class Dispatch:
    def __init__(self, cells: list[Cell], store: Store, progress: Progress | None) -> None:
        # Two names for one trace make cells with one key.
        self._cells, self._store = {cell.key: cell for cell in cells}, store
        self._progress, self.harvest = progress, Harvest()

    def find_missing(self) -> list[Cell]:
        records = self.harvest.records
        records |= {key: record for key in self._cells if (record := self._store.find(key))}
        missing = [cell for key, cell in self._cells.items() if key not in records]
        self.tell(f"{len(missing):,} cells to run, {len(records):,} found saved")
        return missing

    def run(self, missing: list[Cell], pool: Pool) -> None:
        # A cell that another job has claimed goes to the back. If it is still missing then, it is run here too:
        # waiting for a job that hangs would hang this one.
        waiting = deque((cell, False) for cell in missing)
        running: dict[Future[Finished], Cell] = {}
        loaded: set[str] = set()
        while waiting or running:
            room = pool.room()
            while waiting and len(running) < room:
                cell, was_put_off = waiting.popleft()
                if not (self._store.claim(cell.key) or was_put_off):
                    waiting.append((cell, True))
                elif record := self._store.find(cell.key):
                    self._store.release(cell.key)
                    self.harvest.records[cell.key] = record
                    self.tell(f"{cell}: saved by another job")
                else:
                    running[pool.submit(cell)] = cell
                    loaded.add(cell.source_digest)
            for future in wait(running, _POLL_S, FIRST_COMPLETED).done:
                self._finish(running.pop(future), future.result())
            needed = {cell.source_digest for cell in (*running.values(), *(waiting[0][:1] if waiting else ()))}
            for source_digest in loaded - needed:
                pool.forget(source_digest)
            loaded &= needed

    def _finish(self, cell: Cell, finished: Finished) -> None:
        harvest = self.harvest
        harvest.trace_loads += finished.has_loaded
        if finished.record is None:
            harvest.failures[cell.key] = finished
            line = f"FAILED: {finished.cause}"
        else:
            try:
                harvest.records[cell.key] = self._store.save(cell.key, finished.record)
            except MrcError as error:
                kept = f"{len(harvest.records):,} of {len(self._cells):,} cells are saved"
                raise MrcError(f"{error} {kept}, and the same command runs the rest.") from error
            harvest.ran += 1
            line = f"{finished.record['run_s']:.2f} s"
        self._store.release(cell.key)
        self.tell(f"{cell}: {line}")

    def tell(self, line: str) -> None:
        if self._progress:
            self._progress(len(self.harvest.records) + len(self.harvest.failures), len(self._cells), line)

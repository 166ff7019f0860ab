"""Hands the missing cells to threads or a cluster, and saves each as it finishes."""

import itertools
from collections import deque
from contextlib import closing
from typing import Protocol

from mrc import progress
from mrc.batch.cell_runner import Finished, Task
from mrc.batch.cells import ShootoutCell
from mrc.batch.cluster import Cluster
from mrc.batch.local import GuardedThreads, Threads
from mrc.batch.result import CellCounts
from mrc.batch.store import CellStore
from mrc.errors import MrcError
from mrc.options.commands import ShootoutOptions
from mrc.replay.runner import usable_cores
from mrc.results import Row
from mrc.warnings import ResultWarning


class Pool(Protocol):
    def room(self) -> int:
        """How many cells to have under way."""

    def advance(self, tasks: list[Task]) -> list[Finished]:
        """Starts these, and returns whichever cells finish within a moment."""


class Dispatch:
    def __init__(self, cells: list[ShootoutCell], store: CellStore, options: ShootoutOptions) -> None:
        # Two names for one trace make cells with one key.
        self._cells, self._store, self._options = {cell.key: cell for cell in cells}, store, options
        #: Both by key.
        self.records: dict[str, Row] = {key: record for key in self._cells if (record := store.find(key))}
        self.failures: dict[str, Finished] = {}
        self.counts = CellCounts(total=len(self._cells), ran=0, reused=len(self.records), failed=0, trace_loads=0)

    def run_missing(self) -> None:
        missing, scheduler = (
            [cell for cell in self._cells.values() if cell.key not in self.records],
            self._options.scheduler,
        )
        with progress.task("Cells", len(self._cells)) as self._move_bar:
            self._tell(f"{len(missing):,} cells to run, {len(self.records):,} found saved")
            if missing:
                local = GuardedThreads if any(cell.policy_digest or cell.classes for cell in missing) else Threads
                threads = self._options.threads or usable_cores()
                pool = local(threads) if scheduler is None else Cluster(scheduler, self._tell)
                with closing(pool):
                    self._run(missing, pool)

    def _run(self, missing: list[ShootoutCell], pool: Pool) -> None:
        # A cell that another job has claimed goes to the back. If it is still missing then, it is run here too:
        # waiting for a job that hangs would hang this one.
        waiting, numbers = deque((cell, False) for cell in missing), itertools.count()
        running: dict[str, ShootoutCell] = {}
        while waiting or running:
            room, started = pool.room(), []
            while waiting and len(running) < room:
                cell, was_put_off = waiting.popleft()
                if not (self._store.claim(cell.key) or was_put_off):
                    waiting.append((cell, True))
                elif record := self._store.find(cell.key):
                    self.records[cell.key] = record
                    self.counts["reused"] += 1
                    self._store.claim(cell.key, release=True)
                    self._tell(f"{cell}: saved by another job")
                else:
                    running[cell.key] = cell
                    started.append(cell)
            needed = frozenset(cell.source.digest for cell in running.values())
            for finished in pool.advance([Task(cell, next(numbers), needed) for cell in started]):
                self._finish(running.pop(finished.key), finished)

    def _finish(self, cell: ShootoutCell, finished: Finished) -> None:
        self.counts["trace_loads"] += finished.has_loaded
        if finished.record is None:
            self.failures[cell.key] = finished
            self.counts["failed"] += 1
            line: str = ResultWarning("cell-failed", f"{cell}: FAILED: {finished.cause}")
        else:
            try:
                self.records[cell.key] = self._store.save(cell.key, finished.record)
            except MrcError as error:
                kept = f"{len(self.records):,} of {len(self._cells):,} cells are saved"
                raise MrcError(f"{error} {kept}, and the same command runs the rest.") from error
            self.counts["ran"] += 1
            line = f"{cell}: {finished.record['run_s']:.2f} s"
        self._store.claim(cell.key, release=True)
        self._tell(line)

    def _tell(self, line: str) -> None:
        self._move_bar(done := len(self.records) + len(self.failures))
        if self._options.progress:
            self._options.progress(done, len(self._cells), line)

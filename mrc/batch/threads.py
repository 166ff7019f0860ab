"""Cells on this machine's threads, which share each loaded trace."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from mrc.batch.cell_runner import CellRunner, Finished
from mrc.batch.cells import Cell
from mrc.replay.runner import usable_cores


class Threads:
    def __init__(self, count: int | None) -> None:
        self._count, self._workshop = count or usable_cores(), CellRunner()
        self._pool = ThreadPoolExecutor(self._count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A compiled replay cannot be interrupted, and Ctrl-C should not wait for it.
        self._pool.shutdown(wait=False, cancel_futures=True)

    def room(self) -> int:
        return self._count

    def submit(self, cell: Cell) -> Future[Finished]:
        return self._pool.submit(self.run, cell)

    def forget(self, source_digest: str) -> None:
        self._workshop.forget(source_digest)

    def run(self, cell: Cell) -> Finished:
        return self._workshop.run(cell)

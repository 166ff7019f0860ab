"""Cells on a Dask cluster. Results come back here to be saved, so workers need no access to the output."""

import copy
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from mrc.batch import worker
from mrc.batch.cell_runner import Finished
from mrc.batch.cells import Cell
from mrc.batch.digests import code_version
from mrc.batch.traces import Held
from mrc.errors import MrcError

#: Enough of a backlog for an adaptive cluster to grow on.
_LEAST_ROOM = 32
_ASK_EVERY_S = 2.0


class Cluster:
    def __init__(self, scheduler: Any, say: Callable[[str], None]) -> None:
        """`scheduler` is an address, or a Dask cluster or client."""
        try:
            import distributed
        except ImportError as error:
            raise MrcError('--scheduler needs Dask. Install the extra: pip install ".[dask]".') from error
        self._is_borrowed = isinstance(scheduler, distributed.Client)
        try:
            self._client: Any = scheduler if self._is_borrowed else distributed.Client(scheduler, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise MrcError(f"cannot reach the Dask scheduler at {scheduler}: {error}.") from error
        self._job_id, self._say = secrets.token_hex(8), say
        self._threads, self._asked_s, self._submitted = -1, -_ASK_EVERY_S, 0
        self._rows: dict[str, Any] = {}
        self._under_way: set[Any] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # The scheduler may be what went wrong.
        with suppress(Exception):
            if self._client.status == "running":
                self._client.cancel(list(self._under_way))
                self._on_all_workers(worker.end_job).join(_ASK_EVERY_S)
        if not self._is_borrowed:
            self._client.close()

    def room(self) -> int:
        if self._client.status != "running":
            raise _lost(self._client.status)
        if time.monotonic() - self._asked_s >= _ASK_EVERY_S:
            try:
                threads = sum(self._client.nthreads().values())
            except (OSError, RuntimeError, AttributeError) as error:
                raise _lost(error) from error
            if threads != self._threads:
                self._say(f"the cluster has {threads:,} threads" if threads else "waiting for a worker")
            self._threads, self._asked_s = threads, time.monotonic()
        return max(_LEAST_ROOM, 2 * self._threads)

    def submit(self, cell: Cell) -> Future[Finished]:
        rows = None
        if isinstance(source := cell.source, Held):
            # As a task, and not scattered, it outlives the workers that hold it.
            if source.digest not in self._rows:
                self._rows[source.digest] = self._client.submit(copy.copy, source.trace, pure=False)
            cell, rows = replace(cell, source=replace(source, trace=None)), self._rows[source.digest]
        self._submitted += 1
        task = self._client.submit(
            worker.Order(self._job_id, code_version(), cell),
            rows,
            key=f"cell-{self._job_id}{cell.key}",
            # In order, so that few traces are in memory at a time.
            priority=-self._submitted,
        )
        future: Future[Finished] = Future()
        self._under_way.add(task)
        task.add_done_callback(lambda done: self._settle(done, future))
        return future

    def forget(self, source_digest: str) -> None:
        self._rows.pop(source_digest, None)
        self._on_all_workers(worker.forget, source_digest)

    def _on_all_workers(self, function: Callable[..., None], *args: str) -> threading.Thread:
        """It only frees memory, so a worker that has just died must not hold the job up until Dask's timeout."""

        def call() -> None:
            with suppress(Exception):
                self._client.run(function, self._job_id, *args, on_error="ignore")

        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        return thread

    def _settle(self, task: Any, future: Future[Finished]) -> None:
        try:
            future.set_result(task.result())
        except BaseException as error:
            if task.status == "error":
                is_killer = type(error).__name__ == "KilledWorker"
                cause = "it crashed its workers or ran them out of memory" if is_killer else repr(error)
                future.set_result(Finished(None, cause))
            else:
                future.set_exception(_lost(error))
        self._under_way.discard(task)


def _lost(reason: object) -> MrcError:
    return MrcError(
        f"lost the Dask scheduler ({reason}). Finished cells are saved, and the same command runs the rest."
    )

"""Cells on a Dask cluster. Results come back here to be saved, so workers need no access to the output."""

import copy
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from mrc.batch.cell_runner import CellRunners, Finished, Task
from mrc.batch.traces import Held
from mrc.dask_client import connect
from mrc.digests import code_version
from mrc.errors import MrcError
from mrc.trace import Trace
from mrc.warnings import ResultWarning

#: Enough of a backlog for an adaptive cluster to grow on.
_LEAST_ROOM = 32
_ASK_EVERY_S, _POLL_S, _CLEAN_UP_S = 2.0, 0.02, 1.0
_NO_WORKER = ResultWarning("no-workers", "waiting for a worker")


class Cluster:
    def __init__(self, scheduler: Any, say: Callable[[str], None]) -> None:
        self._client, self._is_borrowed = connect(scheduler)
        self._job_id, self._say, self._threads, self._asked_s = secrets.token_hex(8), say, -1, -_ASK_EVERY_S
        #: Dask's futures, by the digest of a trace and by the key of a cell.
        self._rows: dict[str, Any] = {}
        self._running: dict[str, Any] = {}

    def room(self) -> int:
        if self._client.status != "running":
            raise _lost(self._client.status)
        if time.monotonic() - self._asked_s >= _ASK_EVERY_S:
            try:
                threads = sum(self._client.nthreads().values())
            except (OSError, RuntimeError, AttributeError) as error:
                raise _lost(error) from error
            if threads != self._threads:
                self._say(f"the cluster has {threads:,} threads" if threads else _NO_WORKER)
            self._threads, self._asked_s = threads, time.monotonic()
        return max(_LEAST_ROOM, 2 * self._threads)

    def advance(self, tasks: list[Task]) -> list[Finished]:
        for task in tasks:
            self._rows = {digest: rows for digest, rows in self._rows.items() if digest in task.needed}
            if isinstance(source := task.cell.source, Held):
                # As a task, and not scattered, it outlives the workers that hold it.
                if source.digest not in self._rows:
                    self._rows[source.digest] = self._client.submit(copy.copy, source.trace, pure=False)
                task = task.with_rows(None)
            # Dask would walk through the cell's fields if it were an argument.
            run, key = partial(_run_on_worker, self._job_id, code_version(), task), task.cell.key
            # In order, so that few traces are in memory at a time.
            naming = {"key": f"cell-{self._job_id}{key}", "priority": -task.number}
            self._running[key] = self._client.submit(run, self._rows.get(source.digest), **naming)
        time.sleep(_POLL_S)
        return [_outcome(key, self._running.pop(key)) for key in list(self._running) if self._running[key].done()]

    def close(self) -> None:
        def clean_up() -> None:
            with suppress(Exception):
                self._client.cancel(list(self._running.values()))
                self._client.run(_end_job, self._job_id, on_error="ignore")

        # It only frees resources, so a dead scheduler or worker must not hold the job up until Dask's timeout.
        (thread := threading.Thread(target=clean_up, daemon=True)).start()
        thread.join(_CLEAN_UP_S)
        if not self._is_borrowed:
            self._client.close()


def _outcome(key: str, future: Any) -> Finished:
    try:
        finished: Finished = future.result()
    except Exception as error:
        if future.status != "error":
            raise _lost(error) from error
        is_killer = type(error).__name__ == "KilledWorker"
        return Finished(key, cause="it crashed its workers or ran them out of memory" if is_killer else repr(error))
    return finished


def _lost(reason: object) -> MrcError:
    advice = "Finished cells are saved, and the same command runs the rest."
    return MrcError(f"lost the Dask scheduler ({reason}). {advice}")


# A job that was killed never says that it is done, so only the latest are kept.
@lru_cache(maxsize=4)
def _runners_of(_job_id: str) -> CellRunners:
    return CellRunners()


def _run_on_worker(job_id: str, version: str, task: Task, rows: Trace | None) -> Finished:
    if version != code_version():
        return Finished(task.cell.key, cause=f"a worker runs mrc {code_version()}, and this job {version}.")
    return _runners_of(job_id).for_task(task if rows is None else task.with_rows(rows)).run(task.cell)


def _end_job(job_id: str) -> None:
    _runners_of(job_id).by_trace.clear()

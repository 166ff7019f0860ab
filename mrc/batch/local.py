"""Cells on this machine's threads, which share each loaded trace: in this process, or in a child that may crash."""

import os
import signal
import sys
import tempfile
import threading
from collections import deque
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from functools import cache
from multiprocessing import get_context, parent_process
from types import ModuleType

from mrc.batch.cell_runner import CellRunners, Finished, Task
from mrc.batch.traces import Held
from mrc.jit.slices import StoppablePool

_POLL_S = 0.2
_HINT = "If memory did not run out: `mrc check-policy` and `mrc analyze --debug` check every index."
_spawning = threading.Lock()


class Threads:
    def __init__(self, count: int) -> None:
        self._count, self._pool, self._runners = count, StoppablePool(count), CellRunners()
        self._running: set[Future[Finished]] = set()

    def room(self) -> int:
        return self._count

    def advance(self, tasks: list[Task]) -> list[Finished]:
        self._running |= {self._pool.submit(self._runners.for_task(task).run, task.cell) for task in tasks}
        done, self._running = wait(self._running, _POLL_S, FIRST_COMPLETED)
        return [future.result() for future in done]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class GuardedThreads:
    """For a user's policy, which is compiled without bounds checks."""

    def __init__(self, count: int) -> None:
        self._count, self._shared, self._alone = count, _Child(count), _Child(1)
        self._suspects: deque[Task] = deque()

    def room(self) -> int:
        return self._count

    def advance(self, tasks: list[Task]) -> list[Finished]:
        finished, lost = self._shared.advance(tasks)
        # Any of the cells under way may have caused a crash, so each runs again by itself.
        self._suspects += lost
        retry = [self._suspects.popleft()] if self._suspects and not self._alone.running else []
        retried, culprits = self._alone.advance(retry)
        cause = f"it ended its process ({self._alone.ending}). {_HINT}"
        return [*finished, *retried, *(Finished(task.cell.key, cause=cause) for task in culprits)]

    def close(self) -> None:
        self._shared.close()
        self._alone.close()


class _Child:
    """`Threads` in one process, started when it is needed. A process for each thread would each load the trace."""

    def __init__(self, threads: int) -> None:
        self._threads, self.ending = threads, ""
        self._pool: ProcessPoolExecutor | None = None
        self.running: dict[str, Task] = {}

    def advance(self, tasks: list[Task]) -> tuple[list[Finished], list[Task]]:
        """The cells that have finished, and those that were lost with the process."""
        self.running |= {task.cell.key: task for task in tasks}
        if not self.running:
            return [], []
        try:
            pool = self._pool or self._start()
            finished = pool.submit(_advance, self._threads, list(map(self._to_send, tasks))).result()
        except BrokenExecutor:
            self.close()
            lost, self.running = list(self.running.values()), {}
            return [], lost
        for cell in finished:
            del self.running[cell.key]
        return finished, []

    def close(self) -> None:
        if self._pool:
            # A policy that hangs would never let the pool shut down.
            self._process.kill()
            self._pool.shutdown(cancel_futures=True)
            self._scratch.cleanup()
            code, self._pool = self._process.exitcode or 0, None
            self.ending = f"{signal.strsignal(-code)}" if code < 0 else f"exit status {code}"

    def _start(self) -> ProcessPoolExecutor:
        self._scratch, self._held = tempfile.TemporaryDirectory(prefix="mrc-"), frozenset[str]()
        # Ctrl-C is the parent's to handle.
        pool = ProcessPoolExecutor(1, get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_IGN))
        # Spawning would run the caller's script again, and with it this shootout.
        with _spawning:
            script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
            try:
                pool.submit(_set_up_child, self._scratch.name)
            finally:
                sys.modules["__main__"] = script
        (self._process,), self._pool = pool._processes.values(), pool
        return pool

    def _to_send(self, task: Task) -> Task:
        is_there = isinstance(source := task.cell.source, Held) and source.digest in self._held
        self._held = self._held & task.needed | {source.digest}
        return task.with_rows(None) if is_there else task


def _set_up_child(scratch: str) -> None:
    def end_with_parent() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    # The parent removes what a killed child leaves there.
    tempfile.tempdir = scratch
    # What a policy prints must not mix with the JSON.
    os.dup2(2, 1)


_threads_of_child = cache(Threads)


def _advance(threads: int, tasks: list[Task]) -> list[Finished]:
    return _threads_of_child(threads).advance(tasks)

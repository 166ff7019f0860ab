"""Cells on the threads of a child process. A user's policy is compiled without bounds checks, and may crash it."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress

from mrc.batch.cell_runner import CellRunner, Finished
from mrc.batch.cells import Cell
from mrc.batch.threads import Threads

#: Ctrl-C is the parent's to handle, and a policy's modules must be found as the parent finds them.
_START = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]; "
    f"from {__name__} import serve; serve()"
)


class _Child:
    def __init__(self) -> None:
        command = [sys.executable, "-c", _START, *sys.path]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin is not None
        # One pickler for all cells sends what they share only once.
        self._orders, self._pickler = self._process.stdin, pickle.Pickler(self._process.stdin)
        self._sending, self._lock = threading.Lock(), threading.Lock()
        self._waiting: dict[str, Future[Finished | None]] = {}
        self.has_ended = False
        threading.Thread(target=self._listen, daemon=True).start()

    def run(self, cell: Cell) -> Finished | None:
        """None if the process ends first."""
        with self._lock:
            if self.has_ended:
                return None
            answer = self._waiting[cell.key] = Future()
        self.send(cell)
        return answer.result()

    def send(self, order: Cell | str) -> None:
        """A cell to run, or the digest of a trace to forget."""
        with self._sending, suppress(OSError, ValueError):
            self._pickler.dump(order)
            self._orders.flush()

    def end(self) -> str:
        """Returns how it ended."""
        self._process.kill()
        code = self._process.wait()
        return f"{signal.strsignal(-code)}" if code < 0 else f"exit status {code}"

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as answers, suppress(EOFError, pickle.UnpicklingError):
            while True:
                key, finished = pickle.load(answers)
                self._waiting.pop(key).set_result(finished)
        self._process.wait()
        with self._lock:
            self.has_ended = True
            for answer in self._waiting.values():
                answer.set_result(None)
        with suppress(OSError):
            self._orders.close()


class GuardedThreads(Threads):
    def __init__(self, count: int | None) -> None:
        super().__init__(count)
        self._is_closed = False
        self._children: dict[str, _Child] = {}
        self._starting, self._alone = threading.Lock(), threading.Lock()

    def __exit__(self, *_: object) -> None:
        with self._starting:
            self._is_closed = True
        super().__exit__()
        for child in self._children.values():
            child.end()

    def forget(self, source_digest: str) -> None:
        for child in list(self._children.values()):
            child.send(source_digest)

    def run(self, cell: Cell) -> Finished:
        finished = (child := self._child("shared")).run(cell)
        if finished is None and self.room() > 1:
            # Any of the cells under way may have been the cause, so each runs again by itself.
            with self._alone:
                finished = (child := self._child("alone")).run(cell)
        hint = "`mrc check-policy` and `mrc analyze --debug` check every index"
        return finished or Finished(None, f"it ended its process ({child.end()}). If memory did not run out: {hint}.")

    def _child(self, role: str) -> _Child:
        with self._starting:
            if not self._is_closed and (role not in self._children or self._children[role].has_ended):
                self._children[role] = _Child()
            return self._children[role]


def serve() -> None:
    """The child's side."""
    answers, workshop, lock = os.fdopen(os.dup(1), "wb"), CellRunner(), threading.Lock()
    # What a policy prints must not mix with the answers.
    os.dup2(2, 1)

    def answer(cell: Cell) -> None:
        finished = workshop.run(cell)
        with lock:
            pickle.dump((cell.key, finished), answers)
            answers.flush()

    orders = pickle.Unpickler(sys.stdin.buffer)
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            if isinstance(order := orders.load(), str):
                workshop.forget(order)
            else:
                threading.Thread(target=answer, args=[order], daemon=True).start()
    # The parent is gone, and nobody would save what is under way.
    os._exit(0)

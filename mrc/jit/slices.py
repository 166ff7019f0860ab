"""Long compiled loops that show progress and can be interrupted.

Python handles a signal only in the main thread, and only between its own instructions. So a loop runs on a thread of
its own, compiling included, while the caller waits. Slices end by the clock, since no count of steps bounds their time.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mrc.jit.arrays import Array
from mrc.jit.kernels import is_uncompiled
from mrc.jit.structs import struct
from mrc.progress import task

Value = TypeVar("Value")

_SLICE_S = 0.2
_IS_DUE, _REACHED = range(2)
# Of the pools that this thread works for, directly or not.
_stop_signals: ContextVar[tuple[threading.Event, ...]] = ContextVar("stop_signals", default=())


class Stopped(BaseException):
    """Ends the work of a pool that was shut down. It is no failure of that work, and so no Exception."""


class StoppablePool(ThreadPoolExecutor):
    """Threads whose loops stop at `shutdown(cancel_futures=True)`, as do those of the pools that they make.

    Work runs in its caller's context, and so uncompiled if the caller is.
    """

    def __init__(self, threads: int) -> None:
        self._stop = threading.Event()
        super().__init__(threads)

    def submit(self, work: Callable[..., Value], /, *args: Any, **keywords: Any) -> Future[Value]:
        context = copy_context()
        context.run(_stop_signals.set, (*_stop_signals.get(), self._stop))
        # Python joins a pool's threads at exit, so they must not be the ones that wait for the compiler.
        return super().submit(context.run, interruptible, partial(work, *args, **keywords))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self._stop.set()
        super().shutdown(wait, cancel_futures=cancel_futures)


@struct
class Slice(NamedTuple):
    """A loop's items from `start` up to `stop`. It asks `ends_at` after each, and keeps its state in arrays."""

    start: int
    stop: int
    state: Array

    def ends_at(self, next_item: int) -> bool:
        """Whether the loop must return now. It is then called again from `next_item`."""
        if self.state[_IS_DUE] == 0:
            return False
        self.state[_REACHED] = next_item
        return True

    def expire(self) -> None:
        self.state[_IS_DUE] = 1


def run_in_slices(label: str, loop: Callable[[Slice], object], stop: int, start: int = 0) -> None:
    """Run `loop` over the items from `start` up to `stop`. It must hold all that it reads, as it may outlive this."""
    with ExitStack() as bar:
        advance = None
        while start < stop:
            part = Slice(start, stop, np.array([0, stop], np.int64))
            interruptible(partial(loop, part), part.expire)
            if (start := int(part.state[_REACHED])) < stop:
                # Most loops end within one slice, and their bars would only flicker.
                advance = advance or bar.enter_context(task(label, stop))
                advance(start)


def interruptible(work: Callable[[], Value], hurry: Callable[[], None] = lambda: None) -> Value:
    """The result of `work`, which an interrupted caller leaves behind. `hurry` asks it to return early."""
    _raise_if_stopped()
    if is_uncompiled():
        return work()
    result: Future[Value] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    try:
        threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
        while not wait([result], _SLICE_S).done:
            hurry()
            _raise_if_stopped()
    finally:
        hurry()
    return result.result()


def _raise_if_stopped() -> None:
    if any(signal.is_set() for signal in _stop_signals.get()):
        raise Stopped

"""Progress bars. Long work opens a `task`, which is drawn only where the command line has asked for it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_bars: "Progress | None" = None


@contextmanager
def on_terminal() -> Iterator[None]:
    """Draw the tasks of every thread on standard error, if a person is watching."""
    global _bars
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as _bars:
        try:
            yield
        finally:
            _bars = None


@contextmanager
def task(label: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Yield a function to call with the amount done so far, and with the total if that has changed."""
    if (bars := _bars) is None:
        yield lambda done, total=None: None
        return
    bar = bars.add_task(label, total=total)
    try:
        yield lambda done, total=None: bars.update(bar, completed=done, total=total)
    finally:
        bars.remove_task(bar)


@contextmanager
def counting(label: str, total: int, report: Callable[[int, int], None] | None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each further amount. A Python caller's `report` hears of the sum and the total."""
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done = min(done + amount, total)
        show(done)
        if report:
            report(done, total)

    with task(label, total) as show:
        yield advance

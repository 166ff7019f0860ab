"""What went wrong or was assumed while reading."""

from mrc.errors import MrcError
from mrc.ingest.sources import Source


class BadRecordError(Exception):
    """One record cannot be read. Whoever knows its line passes the cause to `Report.reject`."""


class Report:
    def __init__(self, skip_bad: bool) -> None:
        self._skip_bad = skip_bad
        self._warnings: dict[str, None] = {}
        self._tallies: dict[str, tuple[int, str]] = {}

    def warn(self, message: str) -> None:
        self._warnings[message] = None

    def tally(self, what: str, first: str, count: int = 1) -> None:
        """Count occurrences of `what` into one warning, which also names the first."""
        earlier, first = self._tallies.get(what, (0, first))
        self._tallies[what] = (earlier + count, first)

    def reject(self, source: Source, line: int, cause: str, count: int = 1) -> None:
        """Stop at a broken record, unless it may be skipped. `count` includes later ones with the same cause."""
        problem = f"{source.place(line)}: {cause}"
        if line == source.unended_line:
            self.warn(f"{source.place(line)}: the last line is cut off, as in a log still being written, and skipped.")
        elif self._skip_bad:
            self.tally("Broken records skipped", problem, count)
        else:
            raise MrcError(f"{problem}. Mend it, or skip broken records with --skip-bad.")

    def warn_of_unended_row(self, source: Source) -> None:
        """A row of a table can be cut inside its last cell and still look whole."""
        place = source.place(source.unended_line or 0)
        self.warn(f"{place}: the last row has no line end. It was read as whole, but may be cut off.")

    def reject_file(self, problem: str) -> None:
        if not self._skip_bad:
            raise MrcError(problem)
        self.tally("Unreadable files skipped, in whole or from the fault on", problem.rstrip("."))

    def warnings(self) -> tuple[str, ...]:
        tallies = (f"{what}: {count:,} (first: {first})." for what, (count, first) in self._tallies.items())
        return (*self._warnings, *tallies)


def shown(value: object) -> str:
    """A value as a message quotes it: short, and with no control characters."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return repr(text if len(text) <= 40 else f"{text[:37]}...")

"""What went wrong or was assumed while reading."""

from mrc.errors import MrcError
from mrc.ingest.sources import Source


class BadRecordError(Exception):
    """One record cannot be read. Whoever knows its line passes the cause to `Report.reject`."""


class Report:
    """Warnings are stored in the trace, so they name places and never quote a record. Errors may."""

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
        if line == source.unended_line:
            self.warn(f"{source.place(line)}: the last line is cut off, as in a log still being written, and skipped.")
        elif self._skip_bad:
            self.tally("Broken records skipped", source.place(line), count)
        else:
            raise MrcError(f"{source.place(line)}: {cause}. Mend it, or skip broken records with --skip-bad.")

    def reject_file(self, name: str, error: MrcError) -> None:
        if not self._skip_bad:
            raise error
        self.tally("Unknown or damaged files skipped, in whole or from the fault on", name)

    def warnings(self) -> tuple[str, ...]:
        tallies = (f"{what}: {count:,} (first: {first})." for what, (count, first) in self._tallies.items())
        return (*self._warnings, *tallies)


def shown(value: object) -> str:
    """A value as a message quotes it: short, and with no control characters."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return repr(text if len(text) <= 40 else f"{text[:37]}...")

"""What went wrong or was assumed while reading."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from mrc.errors import MrcError
from mrc.ingest.files.sources import DamagedFileError, Source
from mrc.warnings import ResultWarning

TOO_DEEP = "the record is nested deeper than the limit of about 1,000 levels"


class BadRecordError(Exception):
    """One record cannot be read. Whoever knows its line passes the cause to `ReadReport.reject`."""


class ReadReport:
    """Warnings are stored in the trace, so they name places and never quote a record. Errors may."""

    def __init__(self, skip_bad: bool) -> None:
        self._skip_bad = skip_bad
        self._warnings: dict[ResultWarning, None] = {}
        self._tallies: dict[tuple[str, str], tuple[int, str]] = {}

    def warn(self, code: str, text: str) -> None:
        self._warnings[ResultWarning(code, text)] = None

    def tally(self, code: str, what: str, first: str, count: int = 1) -> None:
        """Count occurrences of `what` into one warning, which also names the first."""
        earlier, first = self._tallies.get((code, what), (0, first))
        self._tallies[code, what] = (earlier + count, first)

    def reject(self, source: Source, line: int, cause: str | Exception, count: int = 1) -> None:
        """Stop at a broken record, unless it may be skipped. `count` includes later ones with the same cause."""
        place = source.place(line)
        if line == source.unended_line:
            cut = f"{place}: the last line is cut off, as in a log still being written, and skipped."
            self.warn("last-line-cut", cut)
        elif self._skip_bad:
            self.tally("broken-records", "Broken records skipped", place, count)
        else:
            cause = TOO_DEEP if isinstance(cause, RecursionError) else cause
            raise MrcError(f"{place}: {cause}. Mend it, or skip broken records with --skip-bad.")

    @contextmanager
    def guard_file(self, name: str) -> Iterator[None]:
        """Stop at a file that the block finds damaged, unless it may be skipped."""
        try:
            yield
        except DamagedFileError:
            if not self._skip_bad:
                raise
            self.tally("damaged-files", "Unknown or damaged files skipped, in whole or from the fault on", name)

    def warnings(self) -> tuple[ResultWarning, ...]:
        tallies = (
            ResultWarning(code, f"{what}: {count:,} (first: {first}).")
            for (code, what), (count, first) in self._tallies.items()
        )
        return (*self._warnings, *tallies)


def shown(value: object) -> str:
    """A value as a message quotes it: short, and with no control characters."""
    text = bytes(value).decode(errors="replace") if isinstance(value, bytes | msgspec.Raw) else str(value)
    return repr(text if len(text) <= 40 else f"{text[:37]}...")

"""The files of one recorder: lines of JSON, each in the file before the next is made."""

import os
import secrets
import time
from contextlib import suppress
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path

_ROTATE_S = 3600


class Segments:
    """A file is never opened again, so recorders may share a folder, and a kill can cut only a file's last line."""

    def __init__(self, folder: Path, rotate_bytes: int) -> None:
        self._folder, self._rotate_bytes = folder, rotate_bytes
        self._file: FileIO | None = None
        self._opened_s = 0.0
        self._notice: Path | None = None

    def write(self, lines: bytes) -> None:
        """All of them, or none and an OSError."""
        if self._file and self._is_due(self._file):
            self.close()
        file = self._file = self._file or self._open()
        start = file.tell()
        try:
            while lines:
                lines = lines[file.write(lines) or 0 :]
        except OSError:
            self._undo(file, start)
            raise

    def note_unrecorded(self, count: int) -> None:
        """A full disk often still takes an empty file, and readers name one in a warning. 0 removes it."""
        earlier, self._notice = self._notice, None
        with suppress(OSError):
            if earlier:
                earlier.unlink()
        with suppress(OSError):
            if count:
                self._notice = self._folder / f"{count}-requests-were-not-recorded-{secrets.token_hex(3)}"
                self._notice.touch()

    def _is_due(self, file: FileIO) -> bool:
        is_removed = not os.fstat(file.fileno()).st_nlink
        return is_removed or file.tell() >= self._rotate_bytes or time.monotonic() - self._opened_s >= _ROTATE_S

    def _open(self) -> FileIO:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._opened_s = time.monotonic()
        return FileIO(self._folder / f"mrc-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(3)}.jsonl", "x")

    def _undo(self, file: FileIO, start: int) -> None:
        """The next write starts a new file, in case this one is at a limit of its own."""
        with suppress(OSError):
            file.truncate(start)
        self.close()
        if not start:
            Path(str(file.name)).unlink(missing_ok=True)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError), file:
                os.fsync(file.fileno())

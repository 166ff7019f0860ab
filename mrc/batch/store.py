"""The saved cells of an output folder: one small file each, named by its key."""

import json
import os
import sys
from contextlib import suppress
from typing import Any

from mrc.batch.storage import StoragePath
from mrc.digests import digest_of
from mrc.results import Row

if sys.platform != "win32":
    import fcntl


class CellStore:
    def __init__(self, out: StoragePath) -> None:
        self._folder = out / "cells"
        self._folder.make_folder()
        self._claims: int | None = None
        if self._folder.local and sys.platform != "win32":
            with self._folder.faults("write"):
                self._claims = os.open(self._folder.local / "claims", os.O_RDWR | os.O_CREAT, 0o666)

    def close(self) -> None:
        if self._claims is not None:
            os.close(self._claims)

    def find(self, key: str) -> Row | None:
        """A damaged file counts as missing."""
        if not (file := self._folder / f"{key}.json").is_file:
            return None
        content = file.read()
        with suppress(ValueError, KeyError, TypeError):
            saved = json.loads(content)
            if saved["check"] == digest_of(key, saved["record"]):
                return dict(saved["record"])
        return None

    def save(self, key: str, record: Row) -> Row:
        """Returns the record as `find` will, so that a fresh cell and a saved one cannot differ."""
        plain: Row = json.loads(json.dumps(record, default=_plain))
        (self._folder / f"{key}.json").write(json.dumps({"check": digest_of(key, plain), "record": plain}).encode())
        return plain

    def claim(self, key: str, *, release: bool = False) -> bool:
        """False if another job is running this cell. The system frees a job's claims when it dies.

        Claims only spare work. Where there are no locks, both jobs run the cell and save the same result.
        """
        if self._claims is None:
            return True
        try:
            fcntl.lockf(self._claims, fcntl.LOCK_UN if release else fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(key[:12], 16))
        except OSError as error:
            return not isinstance(error, BlockingIOError | PermissionError)
        return True


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else str(value)

"""Files and folders, here or at a URL that Arrow's file systems open."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from mrc.errors import MrcError
from mrc.files import PathLike, atomic_output


def is_url(location: object) -> bool:
    return isinstance(location, str) and bool(re.match(r"[a-zA-Z][\w+.-]+://", location))


def without_secrets(text: str) -> str:
    """A URL may carry keys before its host and in its query, and reports get passed around."""
    return re.sub(r"(?<=://)[^?]*@|\?.*", "", text) if is_url(text) else text


@dataclass(frozen=True)
class StoragePath:
    system: Any
    path: str
    #: What messages call it.
    shown: str

    @classmethod
    def at(cls, location: PathLike) -> "StoragePath":
        if not str(location):
            raise MrcError("a path is empty.")
        if not is_url(location):
            return cls(pafs.LocalFileSystem(), Path(location).expanduser().absolute().as_posix(), str(location))
        shown = without_secrets(str(location))
        try:
            system, path = pafs.FileSystem.from_uri(location)
        except (pa.ArrowException, OSError, ValueError, ImportError) as error:
            reason = str(error).replace(str(location), shown)
            raise MrcError(f"{shown}: Arrow cannot open this URL: {reason}") from error
        return cls(system, path, shown)

    def __truediv__(self, name: str) -> "StoragePath":
        return StoragePath(self.system, f"{self.path.rstrip('/')}/{name}", f"{self.shown.rstrip('/')}/{name}")

    @property
    def local(self) -> Path | None:
        return Path(self.path) if isinstance(self.system, pafs.LocalFileSystem) else None

    @property
    def is_folder(self) -> bool:
        return self._is(pafs.FileType.Directory)

    @property
    def is_file(self) -> bool:
        return self._is(pafs.FileType.File)

    def names_below(self) -> list[str]:
        with self.faults("list"):
            found = self.system.get_file_info(pafs.FileSelector(self.path, recursive=True))
        return [info.path.removeprefix(self.path).lstrip("/") for info in found if info.is_file]

    def make_folder(self) -> None:
        with self.faults("make the folder"):
            if self.local:
                self.local.mkdir(parents=True, exist_ok=True)
            elif not self.is_folder:
                self.system.create_dir(self.path)

    @contextmanager
    def reading(self) -> Iterator[Any]:
        with self.faults("read"), self.system.open_input_stream(self.path, compression=None) as stream:
            yield stream

    def read(self) -> bytes:
        with self.reading() as stream:
            return bytes(stream.read())

    def write(self, content: bytes) -> None:
        """A reader finds the old content or the new, never a part."""
        if self.local:
            with atomic_output(self.local) as local_scratch:
                local_scratch.write_bytes(content)
            return
        scratch = f"{self.path}.{secrets.token_hex(6)}.tmp"
        with self.faults("write"):
            with self.system.open_output_stream(scratch, compression=None) as stream:
                stream.write(content)
            self.system.move(scratch, self.path)

    @contextmanager
    def faults(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise MrcError(f"{self.shown}: cannot {verb}: {getattr(error, 'strerror', None) or error}.") from error

    def _is(self, kind: Any) -> bool:
        with self.faults("read"):
            return bool(self.system.get_file_info(self.path).type == kind)

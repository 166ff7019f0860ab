"""Files as streams of bytes, out of any compression and archive. Nothing is unpacked onto disk."""

import bz2
import gzip
import io
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from mrc.errors import MrcError
from mrc.ingest.paths import is_clutter, reading_order
from mrc.units import format_bytes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 1 << 20
# The limits lie far above what real logs need, so that a wrong file fails before it fills memory.
#: One line, or one JSON record. A prompt of ten million tokens takes about 70 MiB as ids.
RECORD_BYTES = 256 << 20
#: Layers of compression and archives. A .tar.gz of .gz files has three.
ARCHIVE_DEPTH = 6
#: A compressed input may unpack to this much, plus the ratio times its own size. Agent logs reach a ratio of 225.
UNPACKED_FREE_BYTES = 512 << 20
UNPACKED_RATIO = 500
_FAULTS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile)
# `zstd --long=31` is the widest window that the command-line tool writes.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda packed: zstd.open(packed, options=_ZSTD_OPTIONS),
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
}
Watch = Callable[["Source"], None]


class DamagedFileError(MrcError):
    """The bytes of a file cannot be had, from some point on."""


class Source:
    """One file's bytes, read once from the start. `head` shows the first of them beforehand."""

    def __init__(self, name: str, stream: Any, order: tuple[Any, ...], watch: Watch) -> None:
        """`watch` is called whenever more bytes have been fetched."""
        self.name = name
        #: Sorts the sources of one run, whatever order an archive stores them in.
        self.order = order
        #: Set if the bytes are those of a regular file, which can also be read out of order.
        self.path: Path | None = None
        #: What `place` counts.
        self.unit = "line"
        #: The number of the last line, once it is known to follow whole lines and to have no line end.
        self.unended_line: int | None = None
        self.fetched_bytes = 0
        self._stream, self._watch = stream, watch
        self._fault: DamagedFileError | None = None
        self.head = self._fetch(HEAD_BYTES)
        self._unread = io.BytesIO(self.head)

    def place(self, line: int) -> str:
        return f"{self.name}, {self.unit} {line}"

    def check_length(self, line: int, record_bytes: int) -> None:
        if record_bytes > RECORD_BYTES:
            limit = format_bytes(RECORD_BYTES)
            raise MrcError(f"{self.place(line)}: the line or record is longer than the limit of {limit}.")

    def read(self, size: int = -1) -> bytes:
        """Up to `size` bytes, or all. A fault is raised only after every sound byte before it was handed out."""
        if size < 0:
            return b"".join(iter(lambda: self.read(HEAD_BYTES), b""))
        data = self._unread.read(size) or self._fetch(size)
        if self._fault and size and not data:
            raise self._fault
        return data

    def _fetch(self, size: int) -> bytes:
        pieces = []
        try:
            while size > 0 and not self._fault and (piece := self._stream.read1(size)):
                pieces.append(piece)
                size -= len(piece)
        except DamagedFileError as error:
            self._fault = error
        except _FAULTS as error:
            self._fault = _damaged(self.name, error)
        data = b"".join(pieces)
        self.fetched_bytes += len(data)
        self._watch(self)
        if self._fault and not self.fetched_bytes:
            raise self._fault
        return data


class _UnpackLimit:
    """Stops an input that unpacks to far more than any log does."""

    def __init__(self, packed: Source, most_bytes: int | None) -> None:
        self._packed, self._most_bytes = packed, most_bytes
        self.finished_bytes = 0

    def check(self, source: Source) -> None:
        packed_bytes = self._packed.path.stat().st_size if self._packed.path else self._packed.fetched_bytes
        most_bytes = self._most_bytes or UNPACKED_FREE_BYTES + UNPACKED_RATIO * packed_bytes
        if self.finished_bytes + source.fetched_bytes > most_bytes:
            raise MrcError(
                f"{self._packed.name}: {format_bytes(packed_bytes)} unpack to more than the limit of "
                f"{format_bytes(most_bytes)}. If the file is sound, raise the limit with --max-unpacked."
            )


def open_sources(path: Path | None, index: int, most_unpacked_bytes: int | None, watch: Watch) -> Generator[Source]:
    """The files in `path`, or on standard input. Each is readable until the next is asked for."""
    name = str(path) if path else "standard input"
    with ExitStack() as stack:
        try:
            stream = stack.enter_context(path.open("rb")) if path else sys.stdin.buffer
        except OSError as error:
            raise DamagedFileError(f"{name}: cannot read: {error.strerror}.") from error
        source = Source(name, stream, (index,), watch)
        source.path = path if path and path.is_file() else None
        yield from _unpack(source, _UnpackLimit(source, most_unpacked_bytes), 0)


def _unpack(source: Source, limit: _UnpackLimit, depth: int) -> Iterator[Source]:
    if depth > ARCHIVE_DEPTH:
        raise MrcError(f"{source.name}: compression and archives are nested more than {ARCHIVE_DEPTH} deep.")
    for magic, decompress in _DECOMPRESSORS.items():
        if re.match(magic, source.head):
            with decompress(source) as stream:
                yield from _unpack(Source(source.name, stream, source.order, limit.check), limit, depth + 1)
            return
    if source.head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        members = _zip_members(source)
    elif source.head[257:262] == b"ustar":
        members = _tar_members(source)
    else:
        yield source
        limit.finished_bytes += source.fetched_bytes
        return
    for name, stream in members:
        if not is_clutter(PurePosixPath(name)):
            member = Source(f"{source.name}/{name}", stream, (*source.order, reading_order(name)), limit.check)
            yield from _unpack(member, limit, depth + 1)


def _zip_members(source: Source) -> Iterator[tuple[str, Any]]:
    with _archive_faults(source), zipfile.ZipFile(source.path or io.BytesIO(source.read())) as archive:
        if "xl/workbook.xml" in archive.namelist() or "content.xml" in archive.namelist():
            raise DamagedFileError(f"{source.name}: this is a spreadsheet. Save the sheet as CSV, in any dialect.")
        for member in archive.infolist():
            if member.flag_bits & 1:
                raise MrcError(f"{source.name}: the archive is encrypted. Unpack it first.")
            if not member.is_dir():
                with archive.open(member) as stream:
                    yield member.filename, stream


def _tar_members(source: Source) -> Iterator[tuple[str, Any]]:
    file: Any = source
    with _archive_faults(source), tarfile.open(fileobj=file, mode="r|", bufsize=1 << 16) as archive:
        for member in archive:
            if member.isfile():
                yield member.name.removeprefix("./"), archive.extractfile(member)
        # tarfile takes a missing or damaged header for the end. A whole archive ends in two blocks of zeros.
        stream: Any = archive.fileobj
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("the archive has no end marker")
        # Reading on to the end makes a decompressor compare its checksum.
        while source.read(HEAD_BYTES):
            pass


@contextmanager
def _archive_faults(source: Source) -> Iterator[None]:
    try:
        yield
    except (*_FAULTS, NotImplementedError) as error:
        raise _damaged(source.name, error) from error


def _damaged(name: str, error: Exception) -> DamagedFileError:
    advice = " If it is still being written, --skip-bad reads up to the cut." if isinstance(error, EOFError) else ""
    return DamagedFileError(f"{name}: the file is truncated or damaged: {str(error).rstrip('.')}.{advice}")

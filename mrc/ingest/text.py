"""Any text file as UTF-8 with plain line ends, in pieces that end at a line end."""

import codecs
import re
from collections.abc import Iterator

import numpy as np

from mrc.errors import MrcError
from mrc.ingest.limits import RECORD_BYTES
from mrc.ingest.report import Report
from mrc.ingest.sources import HEAD_BYTES, Source
from mrc.units import format_bytes

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = re.compile(r"[\x00-\x07\x0e-\x19\x1c-\x1f]")
COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_SNIFFED_BYTES = 8192


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    stray = error.object[error.start : error.start + 1]
    return stray.decode("cp1252", "ignore") or stray.decode("latin-1"), error.start + 1


codecs.register_error("mrc-windows-1252", _as_windows_1252)


def text_encoding(head: bytes) -> str | None:
    """The encoding of a file that starts with `head`, or None if it is not text."""
    sample = head[:_SNIFFED_BYTES]
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8")
    if encoding == "utf-8" and sample.count(0) > len(sample) // 3:
        encoding = "utf-16-le" if sample[1::2].count(0) > sample[::2].count(0) else "utf-16-be"
    text = sample.decode(encoding, "replace")
    is_binary = len(_CONTROL.findall(text)) > len(text) // 100 or text.count("\ufffd") > 1 + len(text) // 4
    return None if is_binary else encoding


def text_head(source: Source, encoding: str) -> bytes:
    """The start of the text, cleaned as `text_pieces` cleans it."""
    head = source.head if encoding == "utf-8" else source.head.decode(encoding, "replace").encode()
    return _cleaned(head if b"\n" in head else head.replace(b"\r", b"\n"))


def utf8_blocks(source: Source, encoding: str) -> Iterator[bytes]:
    """The file in blocks that may end anywhere."""
    blocks = iter(lambda: source.read(HEAD_BYTES), b"")
    if encoding != "utf-8":
        blocks = (text.encode() for text in codecs.iterdecode(blocks, encoding, "replace"))
    ends_lines_with_return = b"\n" not in source.head
    return (
        (block.replace(b"\r", b"\n") for block in blocks) if ends_lines_with_return and b"\r" in source.head else blocks
    )


def text_pieces(source: Source, encoding: str, report: Report) -> Iterator[tuple[int, bytes]]:
    """(number of the first line, whole lines). A last line with no line end is a piece of its own."""
    line = 1
    held: list[bytes] = []
    held_bytes = 0
    for block in utf8_blocks(source, encoding):
        end = block.rfind(b"\n") + 1
        if end:
            piece = b"".join([*held, memoryview(block)[:end]])
            held, held_bytes = [], 0
            if not piece.isspace():
                yield line, as_utf8(_cleaned(piece), source, report)
            line += count_line_ends(piece)
        held.append(block[end:])
        held_bytes += len(block) - end
        if held_bytes > RECORD_BYTES:
            raise too_long(source, line)
    if last := _cleaned(b"".join(held)).rstrip(b"\r\x00\x1a"):
        source.unended_line = line if line > 1 else None
        yield line, as_utf8(last, source, report)


def text_lines(source: Source, encoding: str, report: Report) -> Iterator[tuple[int, bytes]]:
    for first_line, piece in text_pieces(source, encoding, report):
        yield from enumerate(piece.removesuffix(b"\n").split(b"\n"), first_line)


def count_line_ends(piece: bytes) -> int:
    # Several times as fast as bytes.count.
    return int(np.count_nonzero(np.frombuffer(piece, np.uint8) == ord("\n")))


def too_long(source: Source, line: int) -> MrcError:
    return MrcError(
        f"{source.place(line)}: the line or record is longer than the limit of {format_bytes(RECORD_BYTES)}."
    )


def _cleaned(piece: bytes) -> bytes:
    if b"\r" in piece:
        piece = piece.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n")
    if b"\x1b" in piece:
        piece = COLOUR.sub(b"", piece)
    if b"\xef" in piece:
        # Files that were joined with `cat` have a mark at the start of each.
        piece = piece.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    return piece


def as_utf8(piece: bytes, source: Source, report: Report) -> bytes:
    try:
        if not piece.isascii():
            piece.decode()
    except UnicodeDecodeError:
        report.warn(f"{source.name} is not all UTF-8. The other bytes were read as Windows-1252.")
        return piece.decode(errors="mrc-windows-1252").encode()
    return piece

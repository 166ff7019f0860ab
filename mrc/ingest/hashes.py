"""Lists of block hashes, straight from their text into 64-bit symbols.

One value gives one symbol whether it is written signed, unsigned, quoted or in hex behind `0x`. A value wider than 64
bits, or any other word, is hashed down to 64 bits.
"""

import json
from typing import Any

import msgspec
import numpy as np

from mrc.ingest.batch import Batch
from mrc.ingest.json_records import loads
from mrc.ingest.report import shown
from mrc.jit import helper, kernel
from mrc.jit.arrays import Array
from mrc.jit.bits import mix

_ZERO, _MINUS, _DOT, _QUOTE, _APOSTROPHE, _LOWER_A, _LOWER_X, _OPEN, _CLOSE = b"0-.\"'ax[]"
_COMMA, _SEMICOLON, _SPACE, _TO_LOWER = b",; \x20"
# Small enough that a residue times 16 still fits in 64 bits.
_PRIME = 2**59 - 55


def parse_hashes(batch: Batch, field: str) -> tuple[Array, Array]:
    """(symbols, offsets) of each row's list. A row whose list is missing or malformed is rejected, and left empty."""
    cells = batch.cells(field)
    texts = cells if set(map(type, cells)) == {msgspec.Raw} else list(map(list_text, cells))
    symbols, offsets, faults = parse_lists(texts)
    if (faults == 0).any():
        texts = list(map(list_text, cells))
        symbols, offsets, faults = parse_lists(texts)

    def cause(row: int) -> str:
        name, rest = batch.name_of(field), bytes(texts[row])[faults[row] :]
        if bytes(texts[row]) == b"null":
            return f"{name} is missing"
        return f"{name} must be a list of whole numbers or strings, but has {shown(rest.partition(b',')[0])}"

    batch.reject(faults >= 0, cause)
    return symbols, offsets


def parse_lists(texts: list[Any]) -> tuple[Array, Array, Array]:
    """(symbols, offsets, faults). A fault is the position in its text of the first thing that is no hash, or -1."""
    data = np.frombuffer(b"\n".join([*texts, b""]), np.uint8)
    stops = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1) - 1
    symbols = np.empty(len(data) // 2, np.uint64)
    offsets, faults = np.zeros(len(texts) + 1, np.int64), np.full(len(texts), -1)
    if not _parse_unsigned(data, stops, symbols, offsets):
        _parse_any(data, stops, symbols, offsets, faults)
    return symbols[: offsets[-1]], offsets, faults


def list_text(cell: Any) -> bytes:
    """A list as `parse_lists` takes it, from raw JSON, a Python list, or a string with or without brackets."""
    if isinstance(cell, msgspec.Raw | bytes):
        return list_text(loads(cell)) if bytes(cell)[:1] == b'"' else bytes(cell)
    if isinstance(cell, str):
        text = cell.strip()
        return (text if text.startswith("[") else f"[{text}]" if text else "null").encode(errors="replace")
    return json.dumps(cell, default=lambda value: f"0x{value.hex()}" if isinstance(value, bytes) else None).encode()


@helper
def _is_separator(byte: Any) -> bool:
    return bool((byte == _COMMA) | (byte <= _SPACE) | (byte == _SEMICOLON))


@helper
def _word(data: Array, start: int, stop: int) -> tuple[np.uint64, bool]:
    """The symbol of any word, and whether the word is a whole number."""
    is_negative = data[start] == _MINUS
    at = start + is_negative
    base = np.uint64(10)
    if stop - at > 2 and data[at] == _ZERO and data[at + 1] | _TO_LOWER == _LOWER_X:
        base, at = np.uint64(16), at + 2
    low = residue = np.uint64(0)
    most = ~np.uint64(0) >> np.uint64(4) if base == np.uint64(16) else ~np.uint64(0) // np.uint64(10)
    is_number, is_wide, is_fraction = at < stop, False, False
    for index in range(at, stop):
        byte = np.int64(data[index])
        digit = np.uint64(byte - _ZERO if byte < _ZERO + 10 else (byte | _TO_LOWER) - _LOWER_A + 10)
        if byte == _DOT and index > at and not is_fraction:
            is_fraction = True
        elif digit >= base or byte == _ZERO + 16 or (is_fraction and digit != 0):
            is_number = False
        elif not is_fraction:
            is_wide = is_wide or bool(low > most or low * base + digit < digit)
            low, residue = low * base + digit, (residue * base + digit) % np.uint64(_PRIME)
    if not is_number:
        low = np.uint64(0)
        for index in range(start, stop):
            low = mix(low ^ np.uint64(data[index]))
        return low, False
    is_wide = is_wide or bool(is_negative and low > np.uint64(1) << np.uint64(63))
    low = np.uint64(0) - low if is_negative else low
    return low ^ mix(residue) if is_wide else low, True


@kernel
def _parse_unsigned(data: Array, stops: Array, symbols: Array, offsets: Array) -> bool:
    """The usual case, quick to compile and to run. Gives up at anything but plain 64-bit numbers."""
    # Unsigned indices spare Numba its check for negative ones.
    one, ten, zero = np.uint64(1), np.uint64(10), np.uint64(_ZERO)
    count = at = np.uint64(0)
    for row in range(len(stops)):
        close = np.uint64(stops[row]) - one
        if data[at] != _OPEN or data[close] != _CLOSE:
            return False
        at += one
        while at < close:
            start, value = at, np.uint64(0)
            while data[at] - zero < ten:
                value = value * ten + (data[at] - zero)
                at += one
            if at > start:
                # Twenty digits fit if they start with 1 and did not wrap around to below 10**19.
                digits = np.int64(at - start)
                if digits > 20 or (digits == 20 and (data[start] != _ZERO + 1 or value < np.uint64(10**19))):
                    return False
                symbols[count] = value
                count += one
            if data[at] != _COMMA and data[at] > _SPACE and at < close:
                return False
            at += one + np.uint64(data[at + one] == _SPACE)
        offsets[row + 1] = count
        at = close + one + one
    return True


@kernel
def _parse_any(data: Array, stops: Array, symbols: Array, offsets: Array, faults: Array) -> None:
    count = first = 0
    for row in range(len(stops)):
        close = stops[row] - 1
        at = first + 1
        if close <= first or data[first] != _OPEN or data[close] != _CLOSE:
            faults[row], at = 0, close
        while at < close:
            start, quote = at, data[at]
            at += 1
            if _is_separator(quote):
                continue
            is_quoted = (quote == _QUOTE) | (quote == _APOSTROPHE)
            while at < close and (data[at] != quote if is_quoted else not _is_separator(data[at])):
                at += 1
            symbols[count], is_number = _word(data, start + is_quoted, at)
            if not (start + 1 < at < close if is_quoted else is_number):
                faults[row], count = start - first, offsets[row]
                break
            at += is_quoted
            count += 1
        offsets[row + 1] = count
        first = stops[row] + 1

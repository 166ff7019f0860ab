"""Lists of block hashes, straight from their text into 64-bit symbols.

One value gives one symbol whether it is written signed, unsigned, quoted or in hex behind `0x`. A value wider than 64
bits, or any other word, is hashed down to 64 bits.
"""

import json
import string
from typing import Any

import msgspec
import numpy as np

from mrc.ingest.files.report import shown
from mrc.ingest.records.batch import RecordBatch
from mrc.ingest.records.json_values import loads
from mrc.jit import helper, kernel
from mrc.jit.arrays import Array
from mrc.jit.bits import mix

_ZERO, _MINUS, _DOT, _QUOTE, _APOSTROPHE, _LOWER_X, _OPEN, _CLOSE = b"0-.\"'x[]"
_COMMA, _SEMICOLON, _SPACE, _TO_LOWER = b",; \x20"
# A wide value is told by its low 64 bits and its residue modulo 2**47 - 1, which has room for four more hex digits.
_RESIDUE_BITS = 47
_DIGITS = np.array([int(chr(byte), 16) if chr(byte) in string.hexdigits else 255 for byte in range(256)], np.uint8)


def parse_hashes(batch: RecordBatch, field: str) -> tuple[Array, Array]:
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
    end = stop
    while end > at and data[end - 1] == _ZERO:
        end -= 1
    # A program that writes every number as a float adds a point and zeros.
    end = end - 1 if end > at and data[end - 1] == _DOT else stop
    bits, modulus = np.uint64(_RESIDUE_BITS), np.uint64(2**_RESIDUE_BITS - 1)
    low = residue = largest = np.uint64(0)
    fourth_power = base * base * base * base
    # Four digits at a time, as if the number had leading zeros to fill the first group.
    for group in range(end - (end - at + 3) // 4 * 4, end, 4):
        value = np.uint64(0)
        for index in range(4):
            digit = np.uint64(_DIGITS[data[np.uint64(group + index)]] if group + index >= at else 0)
            value, largest = value * base + digit, max(largest, digit)
        low, residue = low * fourth_power + value, residue * fourth_power + value
        residue = (residue & modulus) + (residue >> bits)
    if at == end or largest >= base:
        for index in range(start, stop):
            low = (low ^ np.uint64(data[np.uint64(index)])) * np.uint64(0x9E3779B97F4A7C15)
            low ^= low >> np.uint64(32)
        return low, False
    is_wide = bool(residue % modulus != low % modulus)
    is_wide = is_wide or bool(is_negative and low > np.uint64(1) << np.uint64(63))
    low = np.uint64(0) - low if is_negative else low
    return low ^ mix(residue % modulus) if is_wide else low, True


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
    width = 1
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
            # Quoted hashes are mostly of one width. A guess at the end is right if all before it proves to be digits.
            is_guess = is_quoted and start + width < close and data[start + width] == quote
            while True:
                at = start + width if is_guess else start + 1
                while at < close and (data[at] != quote if is_quoted else not _is_separator(data[at])):
                    at += 1
                symbols[count], is_number = _word(data, start + is_quoted, at)
                if is_number or not is_guess:
                    break
                is_guess = False
            width = at - start if is_number else 1
            if not (start + 1 < at < close if is_quoted else is_number):
                faults[row], count = start - first, offsets[row]
                break
            at += is_quoted
            count += 1
        offsets[row + 1] = count
        first = stops[row] + 1

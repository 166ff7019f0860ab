"""Sizes, durations and shares as people type and read them."""

import re
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Literal, NamedTuple, TypeVar

from mrc.errors import MrcError

Item = TypeVar("Item")

_QUANTITY = re.compile(r"\s*(\d[\d_]*\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)\s*([a-z%]*)\s*", re.IGNORECASE | re.ASCII)
BYTE_UNITS = (
    {"b": 1}
    | {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgtp", 1)}
    | {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgtp", 1)}
)
_TOKEN_UNITS = {f"{prefix}tok": 1000**power for power, prefix in enumerate(["", "k", "m", "g", "t"])}
_MICROSECONDS: dict[str, int | Fraction] = {
    "ns": Fraction(1, 1000),
    "us": 1,
    "ms": 10**3,
    "s": 10**6,
    "m": 60 * 10**6,
    "min": 60 * 10**6,
    "h": 3600 * 10**6,
    "d": 86400 * 10**6,
}
# Capacities are added to one another in 64-bit integers.
_LARGEST_SIZE = 2**61


class Size(NamedTuple):
    """A cache size before a trace and a model give it a meaning in blocks or objects."""

    amount: Fraction
    unit: Literal["count", "bytes", "tokens", "share"]
    text: str


def split_quantity(text: object) -> tuple[Fraction, str] | None:
    """The exact, non-negative number in `text` and its lower-cased unit, or None if it is no quantity."""
    match = _QUANTITY.fullmatch(str(text))
    return (Fraction(match[1].replace("_", "")), match[2].lower()) if match else None


def parse_size(text: str | int) -> Size:
    """Read `6553`, `1TiB`, `500GB`, `3Mtok` or `10%`."""
    amount, unit = split_quantity(text) or (Fraction(0), "?")
    label = str(text).strip()
    if unit == "" and amount.denominator == 1:
        size = Size(amount, "count", label)
    elif unit in BYTE_UNITS:
        size = Size(amount * BYTE_UNITS[unit], "bytes", label)
    elif unit in _TOKEN_UNITS:
        size = Size(amount * _TOKEN_UNITS[unit], "tokens", label)
    elif unit == "%":
        size = Size(amount / 100, "share", label)
    else:
        raise MrcError(
            f"{label!r} is not a size. Give a whole count of blocks or objects (6553), bytes (1TiB, 500GB), "
            "tokens (3Mtok) or a share of the working set (10%)."
        )
    if not 0 < size.amount <= _LARGEST_SIZE:
        raise MrcError(f"the size {label!r} must be above zero and at most {format_bytes(_LARGEST_SIZE)}.")
    return size


def parse_bytes(text: str | int, what: str) -> int:
    """Read a number of bytes, with or without a unit."""
    size = parse_size(text)
    if size.unit not in ("bytes", "count") or size.amount < 1:
        raise MrcError(f"{what} {size.text!r} is not a number of bytes, such as 4096 or 9MiB.")
    return int(size.amount)


def parse_duration_s(text: str | float, what: str, *, allow_zero: bool = False) -> float:
    """Read `250ms`, `90s`, `5m`, `1h` or `2d`. A bare number is seconds."""
    amount, unit = split_quantity(text) or (Fraction(0), "?")
    if unit and unit not in _MICROSECONDS:
        raise MrcError(f"{what} {text!r} is not a duration, such as 250ms, 90s, 5m, 1h or 2d.")
    if amount == 0 and not allow_zero:
        raise MrcError(f"{what} must be above zero, not {text!r}.")
    return float(amount * _MICROSECONDS[unit or "s"] / 10**6)


def parse_share(text: str | float, what: str) -> float:
    """Read `0.5%` or `0.005`."""
    amount, unit = split_quantity(text) or (Fraction(0), "?")
    share = amount / 100 if unit == "%" else amount
    if unit not in ("", "%") or share > 1:
        raise MrcError(f"{what} {text!r} is not a share from 0 to 1, or from 0% to 100%.")
    return float(share)


def as_list(value: str | int | Iterable[Item]) -> list[str | int | Item]:
    """The items of a comma-separated string, of an iterable, or the one number given."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return list(value) if isinstance(value, Iterable) else [value]


def format_bytes(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if size_bytes < 1023.5:
            return f"{format_number(size_bytes)} {unit}"
        size_bytes /= 1024
    return f"{format_number(size_bytes)} EiB"


def format_duration(duration_s: float) -> str:
    for unit, length_s, least_s in (("d", 86400, 172800), ("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1)):
        if duration_s >= least_s:
            return f"{format_number(duration_s / length_s)} {unit}"
    unit, part_s = ("ns", 1e-9) if 0 < duration_s < 1e-6 else ("us", 1e-6) if 0 < duration_s < 1e-3 else ("ms", 1e-3)
    return f"{format_number(duration_s / part_s)} {unit}"


def format_number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{Decimal(f'{value:z.3g}'):f}"

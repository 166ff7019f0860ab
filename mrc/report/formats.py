"""One formatter for each unit. Those of bytes, durations and plain numbers are in `mrc.units`."""

import math
import re
from collections.abc import Callable
from typing import Any

from mrc.units import format_bytes, format_duration, format_number, parse_duration_s

Format = Callable[[Any], str]
UNKNOWN = "-"
#: Less is what is left of subtracting equal sums.
_LEAST_USD = 5e-7


def usd(amount: float | None) -> str:
    """Three significant digits below a dollar, cents up to a thousand. templates/explorer.js must agree."""
    if amount is None:
        return UNKNOWN
    if (size := abs(amount)) < _LEAST_USD:
        return "$0.00"
    decimals = 0 if round(size, 2) >= 1000 else max(2, 2 - math.floor(math.log10(float(f"{size:.3g}"))))
    return f"{'-' if amount < 0 else ''}${size:,.{decimals}f}"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:z.1%}"


def percent_change(share: float) -> str:
    return ("+" if round(share, 3) > 0 else "") + f"{share:z,.1%}"


def small_percent(share: float) -> str:
    """For a limit such as 0.05%, and what is held to it."""
    return f"{share:.2%}"


def points(share: float) -> str:
    """A difference of two ratios. Below a tenth of a point, as a sample's error often is, with one more digit."""
    return f"{100 * share:z,.{2 if 0.00005 <= abs(share) < 0.001 else 1}f} points"


def points_change(share: float) -> str:
    return ("+" if share >= 0.00005 else "") + points(share)


def count(number: float) -> str:
    return f"{number:z,.0f}"


def spoken(number: float) -> str:
    """A large count as it is said: 145M."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if number >= size:
            return f"{format_number(number / size)}{suffix}"
    return count(number)


def rank(mean_rank: float) -> str:
    return f"{mean_rank:.2f}"


def gigabytes(size_bytes: float) -> str:
    """For a column that has the unit in its heading, as `gibibytes` is."""
    return f"{size_bytes / 1e9:,.3f}" if size_bytes >= 1e7 or not size_bytes else format_number(size_bytes / 1e9)


def gibibytes(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:,.2f}"


def nanoseconds(time_ns: float) -> str:
    """Memory is compared in nanoseconds. From a millisecond up they could not be read."""
    return format_duration(time_ns / 1e9) if time_ns >= 1e6 else f"{time_ns:,.1f}".removesuffix(".0") + " ns"


def format_ttl(duration_s: float) -> str:
    """Rounded up: where a log's clock is coarse, a TTL just short of the right one keeps far less."""
    shown_s = duration_s
    while parse_duration_s(format_duration(shown_s).replace(",", ""), "a TTL") < duration_s:
        shown_s *= 1.001
    return format_duration(shown_s)


def plain(value: str | float) -> str:
    return value if isinstance(value, str) else ("yes" if value else "no") if isinstance(value, bool) else count(value)


#: The unit in which a CSV file gives what a formatter shows, and how many of it the value 1 is.
UNITS: dict[Format, tuple[str, float]] = {
    usd: ("USD", 1),
    percent: ("%", 100),
    percent_change: ("%", 100),
    small_percent: ("%", 100),
    points: ("points", 100),
    points_change: ("points", 100),
    format_bytes: ("bytes", 1),
    gigabytes: ("GB", 1e-9),
    gibibytes: ("GiB", 2**-30),
    format_duration: ("s", 1),
    format_ttl: ("s", 1),
    nanoseconds: ("ns", 1),
}


def format_of(key: str) -> Format:
    """By the unit in a field's name."""
    units: dict[str, Format] = {"usd": usd, "bytes": format_bytes, "ratio|share|use|closed": percent}
    units |= {"per_s$": format_number, "s$": format_duration, "ns$": nanoseconds}
    return next((show for unit, show in units.items() if re.search(rf"(^|_)({unit})(_|$)", key)), plain)

"""What the keys of a recipe are declared with."""

import math
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from mrc.options.tables import impossible
from mrc.units import parse_duration_s

#: A recipe, or a table of one, as TOML gives it.
Document = dict[str, Any]

LONGEST_S = 100 * 365 * 86400.0

Share = Annotated[float, Meta(ge=0, le=1)]
Exponent = Annotated[float, Meta(ge=0, le=10)]
Tokens = Annotated[int, Meta(ge=0, le=10**9)]
Count = Annotated[int, Meta(ge=1, le=10**9)]
Text = Annotated[str, Meta(min_length=1)]


class RecipeTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename=lambda key: key.removesuffix("_s")):
    """An error in `__post_init__` is printed after the table's path, so it starts with `.key`."""


def check_shares(names: str, shares: dict[str, float]) -> None:
    left = 1.0
    for where, share in shares.items():
        if share > left + 1e-9:
            raise impossible(where, share, f"small enough that {names} sum to at most 1", round(left, 9))
        left -= share


class Seconds(float):
    """A duration, written as seconds or as text such as "5m"."""

    least_s = 0.0

    def __new__(cls, value: Any, where: str = "") -> Self:
        is_negative = str(value).lstrip().startswith("-")
        seconds = -math.inf if is_negative else parse_duration_s(value, where, allow_zero=True)
        if seconds < cls.least_s:
            raise impossible(where, value, f"at least {cls.least_s:g}s", f"{cls.least_s:g}s")
        if seconds > LONGEST_S:
            raise impossible(where, value, "at most 100 years", f"{LONGEST_S / 86400:.0f}d")
        return super().__new__(cls, seconds)


class Period(Seconds):
    least_s = 0.001

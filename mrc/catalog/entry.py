"""What every catalog entry has, and the ranges that its numbers share."""

from typing import Annotated

import msgspec
from msgspec import Meta

# Products and quotients of a few such numbers stay finite.
Positive = Annotated[float, Meta(ge=1e-18, le=1e18)]
NotNegative = Annotated[float, Meta(ge=0, le=1e18)]
Share = Annotated[float, Meta(ge=0, le=1)]
Whole = Annotated[int, Meta(ge=1, le=2**31)]
WholeOrZero = Annotated[int, Meta(ge=0, le=2**31)]


def doc(description: str) -> Meta:
    """A key's line in the reference pages."""
    return Meta(description=description)


class Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table in which a misspelt key is an error."""


class Entry(Strict, frozen=True, kw_only=True):
    name: Annotated[str, doc("What options and results call it.")]
    summary: Annotated[str, doc("A line that describes it.")] = ""
    source: Annotated[str, doc("Where its figures come from.")] = ""
    as_of: Annotated[str, doc("When they were taken.")] = ""

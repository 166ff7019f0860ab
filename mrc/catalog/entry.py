"""What every catalog entry has."""

from typing import Annotated

import msgspec

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e18)]
NotNegative = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
Whole = Annotated[int, msgspec.Meta(ge=1)]
WholeOrZero = Annotated[int, msgspec.Meta(ge=0)]


class Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table in which a misspelt key is an error."""


class Entry(Strict, frozen=True, kw_only=True):
    name: str
    summary: str = ""
    source: str = ""
    as_of: str = ""

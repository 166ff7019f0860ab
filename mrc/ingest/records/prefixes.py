"""A prompt and its reply as `mrc record` stores them: a keyed hash of the prefix that ends at each piece."""

from typing import Annotated

import msgspec
import numpy as np

from mrc.trace.columns import places_within
from mrc.trace.types import Array

VERSION = 1
#: About 16 tokens, the smallest block that engines commonly use.
PIECE_BYTES = 64
#: A collision matters only between two pieces after the same prefix, and then shares that one piece.
HASH = np.dtype(">u4")

_Bytes = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Prefixes(msgspec.Struct, omit_defaults=True):
    """The text is in parts: the tools, each message and the reply. Each part is cut into pieces from its start."""

    hashes: bytes
    part_bytes: list[_Bytes]
    prompt_bytes: _Bytes
    #: Of the tools and system prompt. None unless it is a chat.
    system_bytes: _Bytes | None = None
    #: For each cache mark: the bytes before it, its position among the content blocks, and its TTL in seconds.
    marks: list[tuple[_Bytes, _Bytes, float | None]] = []
    #: Hashed ids of the history that the server puts before these messages, and of the one that it keeps of them.
    continues: str | None = None
    kept_as: list[str] = []


def piece_bytes(part_bytes: list[int]) -> Array:
    lengths = np.array(part_bytes, np.int64)
    parts, places = places_within(-(-lengths // PIECE_BYTES))
    return np.asarray(np.minimum(lengths[parts] - places * PIECE_BYTES, PIECE_BYTES))

"""Keyed hashes of labels, and of every prefix of a prompt."""

import hmac

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from mrc.ingest.records.prefixes import HASH, PIECE_BYTES

_BLOCK_BYTES = 16
#: No UTF-8 has this byte.
_PADDING = b"\xff"


class Hasher:
    def __init__(self, key: bytes) -> None:
        chaining, closing, self._for_labels = (
            hmac.digest(key, use, "sha256") for use in (b"chain", b"close", b"label")
        )
        self._chain = Cipher(algorithms.AES(chaining), modes.CBC(bytes(_BLOCK_BYTES)))
        self._close = Cipher(algorithms.AES(closing), modes.ECB())
        #: It tells keys apart, and says nothing of them.
        self.key_id = hmac.digest(key, b"id", "sha256")[:4].hex()

    def label(self, value: object) -> str:
        return hmac.digest(self._for_labels, str(value).encode(errors="replace"), "sha256")[:8].hex()

    def prefixes(self, parts: list[bytes]) -> bytes:
        """The encrypted CBC-MAC (ISO/IEC 9797-1, algorithm 2) of the prefix up to each piece, cut short.

        One pass of CBC has the state of every prefix, so the whole text takes two calls of AES.
        """
        padded = b"".join(part + _PADDING * (-len(part) % PIECE_BYTES) for part in parts)
        pieces = np.frombuffer(self._chain.encryptor().update(padded), np.uint8).reshape(-1, PIECE_BYTES)
        tags = self._close.encryptor().update(pieces[:, -_BLOCK_BYTES:].tobytes())
        return np.frombuffer(tags, np.uint8).reshape(-1, _BLOCK_BYTES)[:, : HASH.itemsize].tobytes()

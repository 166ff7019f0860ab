"""The hash of each prefix, computed by itself, one block of AES at a time."""

import hashlib
import hmac

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes


def prefix_hashes(key, parts):
    def encrypted(use, block):
        return (
            Cipher(algorithms.AES(hmac.new(key, use, hashlib.sha256).digest()), modes.ECB()).encryptor().update(block)
        )

    pieces = [part[at : at + 64].ljust(64, b"\xff") for part in parts for at in range(0, len(part), 64)]
    hashes = b""
    for count in range(1, len(pieces) + 1):
        text, state = b"".join(pieces[:count]), bytes(16)
        for at in range(0, len(text), 16):
            state = encrypted(b"chain", bytes(a ^ b for a, b in zip(state, text[at : at + 16], strict=True)))
        hashes += encrypted(b"close", state)[:4]
    return hashes

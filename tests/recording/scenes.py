"""Calls recorded without a server."""

import json
import random

import msgspec

from mrc.recording.exchange import Body, Exchange
from mrc.recording.hashing import Hasher
from mrc.recording.rows import rows_of

WORDS = [f"{a}{b}{c}" for a in "bdfgklmnprstvz" for b in ("a", "ei", "o", "u") for c in ("n", "rt", "lk", "")]


def words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def recorded(time_s, request, response, key=b"one key"):
    """The rows, as JSON has them."""
    exchange = Exchange(Body(2**30), Body(2**30), {}, time_s=time_s, status_code=200, is_whole=True)
    exchange.request.add(json.dumps(request).encode())
    exchange.reply.add(response if isinstance(response, bytes) else json.dumps(response).encode())
    return json.loads(msgspec.json.encode(rows_of(exchange, Hasher(key))))

"""The process that parses, hashes and writes. It has a lock and a priority of its own, so it slows no server.

It reads its settings and then batches from standard input, and answers each batch with what became of its exchanges.
"""

import errno
import os
import pickle
import signal
import sys
import time
from collections import Counter
from contextlib import closing, suppress

import msgspec

from mrc.ingest.records.prefixes import VERSION
from mrc.recording.exchange import Exchange
from mrc.recording.hashing import Hasher
from mrc.recording.outcomes import DISK_FULL, RECORDED, TOO_LONG, UNREADABLE, WRITE_FAILED
from mrc.recording.rows import TooLongError, rows_of
from mrc.recording.segments import Segments

_NICENESS = 10
_encode_lines = msgspec.json.Encoder().encode_lines


def _record(exchange: Exchange, hasher: Hasher, segments: Segments) -> str:
    try:
        lines = _encode_lines(rows_of(exchange, hasher))
    except TooLongError:
        return TOO_LONG
    except Exception:  # A client may send anything, and an error's message may quote it.
        return UNREADABLE
    try:
        segments.write(lines)
    except OSError as error:
        return DISK_FULL if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else WRITE_FAILED
    return RECORDED


def main() -> None:
    # It ends when its input does, so that it writes what the server had when that was stopped.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    source, answers = sys.stdin.buffer, sys.stdout.fileno()
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError):
        key, folder, rotate_bytes = pickle.load(source)
        hasher, unwritten = Hasher(key), Counter[str]()
        with closing(Segments(folder, rotate_bytes)) as segments:
            while True:
                exchanges, dropped = pickle.load(source)
                outcomes = Counter(_record(exchange, hasher, segments) for exchange in exchanges)
                del exchanges
                unwritten += dropped + Counter({name: count for name, count in outcomes.items() if name != RECORDED})
                if unwritten:
                    with suppress(OSError):
                        row = {"mrc_record": VERSION, "time_s": round(time.time(), 6), "unrecorded": dict(unwritten)}
                        segments.write(_encode_lines([row]))
                        unwritten.clear()
                    segments.note_unrecorded(unwritten.total())
                os.write(answers, pickle.dumps(outcomes))


if __name__ == "__main__":
    main()

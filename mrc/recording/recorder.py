"""The recorder as a server sees it: it takes a finished exchange at once, or drops it and counts that."""

import atexit
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from mrc.errors import MrcError
from mrc.options.recording import RecorderOptions
from mrc.recording.exchange import Body, Exchange
from mrc.recording.key import load_key
from mrc.recording.outcomes import QUEUE_FULL, RECORDED, TOO_LONG, WRITER_STOPPED, describe

_log = logging.getLogger("mrc.record")
_BATCH_S, _WARNING_S, _CLOSING_S = 0.1, 60, 10
#: What an exchange and each of its chunks take beyond their bytes.
_EXCHANGE_BYTES, _CHUNK_BYTES = 2048, 48


def require_extra(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise MrcError(f"recording needs {' and '.join(missing)}. In mrc's folder, run: pip install '.[record]'")


class Recorder:
    def __init__(self, options: RecorderOptions) -> None:
        require_extra("cryptography")
        self.options, self.folder = options, Path(options.out).expanduser().absolute()
        self.key_path, self._key = load_key(options.key, self.folder)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise MrcError(f"{options.out}: cannot record there: {error.strerror}.") from error
        self._headers = dict(options.label)
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.close)

    def _reset(self) -> None:
        """A forked worker has neither the thread nor the writer of its parent."""
        self._lock, self._is_closing = threading.Lock(), threading.Event()
        self._queue: list[Exchange] = []
        self._queued_bytes = 0
        self._counts, self._untold = Counter[str](), Counter[str]()
        self._sender: threading.Thread | None = None
        self._writer: subprocess.Popen[bytes] | None = None

    @property
    def recorded(self) -> int:
        return self._counts[RECORDED]

    @property
    def dropped(self) -> dict[str, int]:
        with self._lock:
            return {reason: count for reason, count in self._counts.items() if reason != RECORDED}

    def begin(self) -> Exchange:
        most_bytes = self.options.max_body_bytes
        return Exchange(Body(most_bytes), Body(most_bytes), self._headers)

    def submit(self, exchange: Exchange) -> None:
        bodies = exchange.request, exchange.reply
        if any(body.is_too_long for body in bodies):
            self.drop(TOO_LONG)
        elif self._queued_bytes >= self.options.max_queue_bytes:
            self.drop(QUEUE_FULL)
        else:
            size_bytes = _EXCHANGE_BYTES + sum(body.size_bytes + _CHUNK_BYTES * len(body.chunks) for body in bodies)
            with self._lock:
                self._queue.append(exchange)
                self._queued_bytes += size_bytes
            self.start()

    def drop(self, reason: str) -> None:
        with self._lock:
            self._counts[reason] += 1
            self._untold[reason] += 1
        self.start()

    def start(self) -> None:
        """It starts by itself with the first exchange, since a server may fork after it has loaded the recorder."""
        with self._lock:
            if self._sender is None:
                self._sender = threading.Thread(target=self._send, name="mrc-record", daemon=True)
                self._sender.start()

    def close(self) -> None:
        """Write what is queued. A disk that hangs is waited for only so long."""
        atexit.unregister(self.close)
        self._is_closing.set()
        if self._sender:
            self._sender.join(_CLOSING_S)
            if self._sender.is_alive() and (writer := self._writer):
                writer.kill()
                self._sender.join(_CLOSING_S)

    def _send(self) -> None:
        told, next_warning_s, is_last = dict[str, int](), 0.0, False
        self._deliver([], Counter())
        while not is_last:
            is_last = self._is_closing.wait(_BATCH_S)
            with self._lock:
                batch, untold, batch_bytes = self._queue, self._untold, self._queued_bytes
                self._queue, self._untold = [], Counter()
            if batch or untold or (is_last and self._writer):
                self._deliver(batch, untold)
            del batch
            with self._lock:
                self._queued_bytes -= batch_bytes
            if (dropped := self.dropped) != told and time.monotonic() >= next_warning_s:
                _log.warning("mrc served requests that it did not record: %s so far.", describe(dropped))
                told, next_warning_s = dropped, time.monotonic() + _WARNING_S
        self._stop_writer()

    def _deliver(self, batch: list[Exchange], untold: Counter[str]) -> None:
        try:
            writer = self._writer or self._start_writer()
            assert writer.stdin and writer.stdout
            pickle.dump((batch, untold), writer.stdin)
            writer.stdin.flush()
            outcomes = pickle.load(writer.stdout)
            with self._lock:
                self._counts += outcomes
        except (OSError, EOFError, pickle.UnpicklingError):
            self._stop_writer()
            with self._lock:
                self._counts += Counter({WRITER_STOPPED: len(batch)})
                self._untold += untold + Counter({WRITER_STOPPED: len(batch)})
            self._is_closing.wait(1)

    def _start_writer(self) -> "subprocess.Popen[bytes]":
        """The key goes through the pipe, since others can see a process's arguments."""
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-m", "mrc.recording.writer"]
        writer = self._writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)
        assert writer.stdin
        pickle.dump((self._key, self.folder, self.options.rotate_bytes), writer.stdin)
        return writer

    def _stop_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with suppress(OSError, ValueError, subprocess.TimeoutExpired):
                writer.communicate(timeout=_CLOSING_S)
            writer.kill()
            writer.wait()

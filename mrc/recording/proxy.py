"""`mrc record`: the proxy's server, from its start to its last record."""

import asyncio
import socket
import sys
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

from mrc.errors import MrcError
from mrc.options.recording import RecordOptions
from mrc.recording.outcomes import describe
from mrc.recording.recorder import Recorder
from mrc.recording.relay import HEADER_LIMITS, Relay, drop_added_headers, silent_logger
from mrc.recording.result import RecordResult
from mrc.warnings import ResultWarning

#: How long running requests get to end, once it is told to stop. A second Ctrl-C ends them.
_DRAIN_S = 10
_POLL_S = 0.1
_THIS_MACHINE = {"localhost", "127.0.0.1", "0.0.0.0"}
_BACKLOG, _READ_BYTES = 4096, 1 << 18


def run_proxy(options: RecordOptions) -> RecordResult:
    """It serves in a thread, so that the caller may have an event loop of its own, as a notebook does."""
    stop, hurry = options.stop or threading.Event(), threading.Event()
    with _listener(options) as listener, ThreadPoolExecutor(1, "mrc-proxy") as thread:
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        recorder = Recorder(options)
        recorder.start()
        serving = thread.submit(_run, _serve(options, listener, recorder, stop, hurry))
        try:
            with suppress(KeyboardInterrupt):
                if options.on_listening:
                    options.on_listening(url)
                _wait_for(serving)
            stop.set()
            with suppress(KeyboardInterrupt):
                _wait_for(serving)
        finally:
            stop.set()
            hurry.set()
            wait([serving])
            recorder.close()
        serving.result()
    dropped = recorder.dropped
    lost = ResultWarning("unrecorded-requests", f"Requests were served but not recorded: {describe(dropped)}.")
    return RecordResult(
        url=url,
        out=str(recorder.folder),
        key=str(recorder.key_path),
        recorded=recorder.recorded,
        dropped=dropped,
        warnings=[lost] if dropped else [],
    )


def _listener(options: RecordOptions) -> socket.socket:
    (host, port), upstream = options.listen, urlsplit(options.upstream)
    is_same_host = upstream.hostname == host or {host, upstream.hostname} <= _THIS_MACHINE
    if is_same_host and port == (upstream.port or {"http": 80, "https": 443}[upstream.scheme]):
        raise MrcError(f"--upstream is the address that --listen takes, so the proxy would call itself on port {port}.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        raise MrcError(f"cannot listen on {host}:{port}: {error}. Give --listen another address.") from error


def _wait_for(serving: Future[None]) -> None:
    """In short turns, since on Windows no signal ends a wait."""
    while not wait([serving], _POLL_S).done:
        pass


def _run(serving: Coroutine[None, None, None]) -> None:
    if sys.platform == "win32":
        from asyncio import run
    else:
        from uvloop import run
    run(serving)


async def _serve(
    options: RecordOptions, listener: socket.socket, recorder: Recorder, stop: threading.Event, hurry: threading.Event
) -> None:
    app, relay = web.Application(), Relay(options, recorder)
    app.router.add_route("*", r"/{path:[\s\S]*}", relay.handle)
    app.on_response_prepare.append(drop_added_headers)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        shutdown_timeout=_POLL_S,
        access_log=None,
        logger=silent_logger(),
        auto_decompress=False,
        read_bufsize=_READ_BYTES,
        **HEADER_LIMITS,  # type: ignore[arg-type]
    )
    await runner.setup()
    try:
        await (site := web.SockSite(runner, listener, backlog=_BACKLOG)).start()
        await asyncio.to_thread(stop.wait)
        await site.stop()
        # aiohttp's own shutdown stops reading, which would fail a request that is still being sent.
        deadline_s = time.monotonic() + _DRAIN_S
        while relay.running and not hurry.is_set() and time.monotonic() < deadline_s:
            await asyncio.sleep(_POLL_S)
    finally:
        await runner.cleanup()
        await relay.close()

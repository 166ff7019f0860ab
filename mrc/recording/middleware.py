"""The recorder inside an ASGI server."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from mrc.options.recording import RecorderOptions
from mrc.recording.exchange import api_of
from mrc.recording.recorder import Recorder

Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]


class Middleware:
    """Records the calls that `app` answers, as in `vllm serve MODEL --middleware mrc.recording.Middleware`.

    `options` are `out`, `key`, `label`, `max_body`, `max_queue` and `rotate`, as for `mrc.record`. One that is not
    given is read from the environment, such as MRC_RECORD_OUT.
    """

    def __init__(self, app: Callable[[Event, Receive, Send], Awaitable[None]], **options: Any) -> None:
        self.app, self.recorder = app, Recorder(RecorderOptions.from_environment(**options))

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and api_of(scope["method"], scope["path"]):
            return await self._record(scope, receive, send)

        async def send_after_closing(event: Event) -> None:
            # A server that a signal stops may end without running `atexit`.
            if event["type"] == "lifespan.shutdown.complete":
                await asyncio.to_thread(self.recorder.close)
            await send(event)

        return await self.app(scope, receive, send_after_closing if scope["type"] == "lifespan" else send)

    async def _record(self, scope: Event, receive: Receive, send: Send) -> None:
        exchange, is_gone = self.recorder.begin(), False
        exchange.read_headers(exchange.request, _by_name(scope["headers"]))

        async def receive_and_copy() -> Event:
            nonlocal is_gone
            event = await receive()
            if event["type"] == "http.request":
                exchange.request.add(bytes(event.get("body", b"")))
            is_gone |= event["type"] == "http.disconnect"
            return event

        async def copy_and_send(event: Event) -> None:
            if event["type"] == "http.response.start":
                # Servers may be given the headers as an iterator, which can be read once.
                event = {**event, "headers": list(event.get("headers", ()))}
                exchange.start_reply(event["status"], _by_name(event["headers"]))
            elif event["type"] == "http.response.body" and not is_gone:
                exchange.add_to_reply(bytes(event.get("body", b"")))
                exchange.is_whole = not event.get("more_body")
            await send(event)

        try:
            await self.app(scope, receive_and_copy, copy_and_send)
        except Exception:
            exchange.status_code = exchange.status_code or 500
            raise
        finally:
            self.recorder.submit(exchange)


def _by_name(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    return {name.decode("latin-1").lower(): value.decode(errors="replace") for name, value in headers}

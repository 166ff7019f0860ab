"""One request through the proxy: to the upstream and back, as it comes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, ClassVar
from weakref import WeakSet

import aiohttp
import msgspec
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from mrc.options.recording import RecordOptions
from mrc.recording.exchange import Body, Exchange, api_of
from mrc.recording.recorder import Recorder

#: They describe one connection, and not the message (RFC 9110, section 7.6.1).
_HOP_BY_HOP = (
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
    *("proxy-connection", "proxy-authorization", "proxy-authenticate"),
)
_CLIENT_DEFAULTS = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
_SERVER_DEFAULTS = ("Content-Type", "Date", "Server")
#: Uvicorn and llama.cpp close an idle connection after 5 s.
_KEEP_ALIVE_S, _CONNECT_S = 4, 30
#: A connection that closes later than this may have served the request.
_STALE_WITHIN_S = 1
_STARTS_PER_TURN = 4
#: Room for the longest headers that common servers take.
HEADER_LIMITS = {"max_line_size": 1 << 16, "max_field_size": 1 << 16}
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _Connector(aiohttp.TCPConnector):
    """It tells the task that asked whether a connection had been used. aiohttp's tracing would slow every request."""

    was_used: ClassVar[ContextVar[bool]] = ContextVar("was_used", default=False)
    _used: ClassVar[WeakSet[Any]] = WeakSet()

    async def connect(self, *arguments: Any, **keywords: Any) -> aiohttp.connector.Connection:
        self.was_used.set(False)
        connection = await super().connect(*arguments, **keywords)
        self.was_used.set(connection.protocol in self._used)
        self._used.add(connection.protocol)
        return connection


def upstream_session(*, keeps_connections: bool) -> aiohttp.ClientSession:
    """It keeps no cookie, unpacks nothing, queues nothing, and heeds no proxy variable."""
    reuse: dict[str, Any] = {"keepalive_timeout": _KEEP_ALIVE_S} if keeps_connections else {"force_close": True}
    return aiohttp.ClientSession(
        connector=_Connector(limit=0, **reuse),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=_CLIENT_DEFAULTS,
        trust_env=False,
        **HEADER_LIMITS,  # type: ignore[arg-type]
    )


def silent_logger() -> logging.Logger:
    """aiohttp's errors quote the request."""
    logger = logging.Logger("mrc.record.http")
    logger.disabled = True
    return logger


class _Reply(web.StreamResponse):
    def __init__(self, answer: aiohttp.ClientResponse) -> None:
        super().__init__(status=answer.status, reason=answer.reason, headers=_end_to_end(answer.headers))
        self.absent = [name for name in _SERVER_DEFAULTS if name not in answer.headers]


async def drop_added_headers(_request: web.Request, response: web.StreamResponse) -> None:
    for name in response.absent if isinstance(response, _Reply) else ():
        response.headers.popall(name, None)


class Relay:
    def __init__(self, options: RecordOptions, recorder: Recorder) -> None:
        self._options, self._recorder = options, recorder
        self._kept, self._fresh = (upstream_session(keeps_connections=keeps) for keeps in (True, False))
        #: The requests in flight.
        self.running = 0
        self._turn = asyncio.Semaphore(_STARTS_PER_TURN)
        self._upstream = URL(options.upstream)
        self._base = self._upstream.raw_path.rstrip("/")

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if self._base and ".." in request.path.replace("\\", "/").split("/"):
            return _error(400, "the path leads out of that of --upstream")
        api, exchange = api_of(request.method, request.path), self._recorder.begin()
        if not api:
            exchange.reply.most_bytes = 0
        exchange.read_headers(exchange.request, request.headers)
        self.running += 1
        try:
            return await self._pass_on(request, exchange, asks_usage=(api or "").endswith("completions"))
        finally:
            self.running -= 1
            if api:
                self._recorder.submit(exchange)

    async def close(self) -> None:
        await self._kept.close()
        await self._fresh.close()

    def _target(self, request: web.Request) -> URL:
        """Only its path and query are taken. A client's base URL may repeat the upstream's /v1."""
        path, upstream = request.rel_url.raw_path, self._upstream
        path = path if f"{path}/".startswith(f"{self._base}/") else self._base + path
        query = request.rel_url.raw_query_string
        return URL.build(
            scheme=upstream.scheme, authority=upstream.raw_authority, path=path, query_string=query, encoded=True
        )

    async def _pass_on(self, request: web.Request, exchange: Exchange, *, asks_usage: bool) -> web.StreamResponse:
        # asyncio would take a whole burst through each step together, and send its first request as late as its last.
        async with self._turn:
            await asyncio.sleep(0)
        try:
            answer = await self._ask(request, exchange.request, asks_usage and self._options.stream_usage)
        except (aiohttp.ClientError, OSError) as error:
            exchange.status_code = 502
            return _error(502, f"the upstream did not answer ({type(error).__name__})")
        # If the client leaves, this is cancelled, and an answer that was not read to its end closes its connection.
        async with answer:
            exchange.start_reply(answer.status, answer.headers)
            reply = _Reply(answer)
            if request.version < aiohttp.HttpVersion11 and answer.content_length is None:
                reply.force_close()
            try:
                await reply.prepare(request)
                async for chunk in answer.content.iter_any():
                    exchange.add_to_reply(chunk)
                    exchange.is_whole = answer.content.at_eof()
                    await reply.write(chunk)
                exchange.is_whole = True
                await reply.write_eof()
            except (aiohttp.ClientError, OSError):
                # A reply that broke off must not look whole to the client.
                if request.transport:
                    request.transport.close()
        return reply

    async def _ask(self, request: web.Request, copy: Body, asks_usage: bool) -> aiohttp.ClientResponse:
        """A kept connection that the upstream closes at once was stale, and the request gets one new one.

        llama.cpp does that after every stream. The client would not have met it, since the connection was not its own.
        """
        headers, body = _end_to_end(request.headers, "host", "expect"), None
        held = await _start_of_body(request.content, copy, wants_all=asks_usage)
        if request.body_exists and request.content.at_eof() and (asks_usage or request.content_length is not None):
            body = _asking_for_usage(b"".join(held)) if asks_usage and not copy.is_too_long else b"".join(held)
            headers["Content-Length"] = str(len(body))
        sent_s, target = time.monotonic(), self._target(request)

        async def send(session: aiohttp.ClientSession, start: list[bytes]) -> aiohttp.ClientResponse:
            data = _chunks(start, request.content, copy) if body is None and request.body_exists else body
            return await session.request(request.method, target, headers=headers, data=data, allow_redirects=False)

        try:
            return await send(self._kept, held)
        except aiohttp.ClientConnectionError:
            if not _Connector.was_used.get() or time.monotonic() - sent_s > _STALE_WITHIN_S or copy.is_too_long:
                raise
        return await send(self._fresh, list(copy.chunks))


async def _start_of_body(content: aiohttp.StreamReader, copy: Body, *, wants_all: bool) -> list[bytes]:
    """All of it, if it has arrived. It is waited for only if `wants_all`, and then no further than the limit."""
    held = []
    while (wants_all or content.is_eof()) and not copy.is_too_long and not content.at_eof():
        held.append(await content.readany())
        copy.add(held[-1])
    return held


async def _chunks(held: list[bytes], content: aiohttp.StreamReader, copy: Body) -> AsyncIterator[bytes]:
    while held:
        yield held.pop(0)
    async for chunk in content.iter_any():
        copy.add(chunk)
        yield chunk


def _asking_for_usage(body: bytes) -> bytes:
    """Every other field keeps its bytes."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        fields = _decode_object(body)
        options = msgspec.json.decode(fields.get("stream_options", b"null"), type=dict | None) or {}
        if bytes(fields.get("stream", b"")) == b"true" and not options.get("include_usage"):
            return msgspec.json.encode({**fields, "stream_options": options | {"include_usage": True}})
    return body


def _end_to_end(headers: CIMultiDictProxy[str], *others: str) -> CIMultiDict[str]:
    """aiohttp would drop a repeated header whose name is spelled in another case."""
    listed = (name.strip().lower() for value in headers.getall("connection", ()) for name in value.split(","))
    dropped, spellings = {*_HOP_BY_HOP, *listed, *others}, {name.lower(): name for name in headers}
    return CIMultiDict(
        (spellings[low], value) for name, value in headers.items() if (low := name.lower()) not in dropped
    )


def _error(status: int, cause: str) -> web.Response:
    """In a shape that OpenAI's clients and Anthropic's both read."""
    error = {"type": "api_error", "message": f"mrc record: {cause}."}
    return web.json_response({"type": "error", "error": error}, status=status)

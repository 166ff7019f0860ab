"""One request through the proxy: to the upstream and back, as it comes."""

import logging
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from mrc.options.recording import RecordOptions
from mrc.recording.exchange import Exchange, api_of
from mrc.recording.recorder import Recorder

#: They describe one connection, and not the message (RFC 9110, section 7.6.1).
_HOP_BY_HOP = (
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
    *("proxy-connection", "proxy-authorization", "proxy-authenticate"),
)
_CLIENT_DEFAULTS = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
_SERVER_DEFAULTS = ("Content-Type", "Date", "Server")
#: Uvicorn and llama.cpp close an idle connection after 5 s, and a request that meets that would fail.
_KEEP_ALIVE_S, _CONNECT_S = 3, 30
#: Room for the longest headers that common servers take.
HEADER_LIMITS = {"max_line_size": 1 << 16, "max_field_size": 1 << 16}
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def upstream_session() -> aiohttp.ClientSession:
    """It keeps no cookie, unpacks nothing, queues nothing, and heeds no proxy variable."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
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
    def __init__(self, options: RecordOptions, session: aiohttp.ClientSession, recorder: Recorder) -> None:
        self._options, self._session, self._recorder = options, session, recorder
        self._upstream = URL(options.upstream)
        self._base = self._upstream.raw_path.rstrip("/")

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if self._base and ".." in request.path.replace("\\", "/").split("/"):
            return _error(400, "the path leads out of that of --upstream")
        api, exchange = api_of(request.method, request.path), self._recorder.begin()
        if not api:
            exchange.request.most_bytes = exchange.reply.most_bytes = 0
        exchange.read_headers(exchange.request, request.headers)
        try:
            return await self._pass_on(request, exchange, asks_usage=(api or "").endswith("completions"))
        finally:
            if api:
                self._recorder.submit(exchange)

    def _target(self, request: web.Request) -> URL:
        """Only its path and query are taken. A client's base URL may repeat the upstream's /v1."""
        path, upstream = request.rel_url.raw_path, self._upstream
        path = path if f"{path}/".startswith(f"{self._base}/") else self._base + path
        query = request.rel_url.raw_query_string
        return URL.build(
            scheme=upstream.scheme, authority=upstream.raw_authority, path=path, query_string=query, encoded=True
        )

    async def _pass_on(self, request: web.Request, exchange: Exchange, *, asks_usage: bool) -> web.StreamResponse:
        headers = _end_to_end(request.headers, "host", "expect")
        body = await self._body(request, exchange, asks_usage and self._options.stream_usage)
        if isinstance(body, bytes):
            headers["Content-Length"] = str(len(body))
        try:
            answer = await self._session.request(
                request.method, self._target(request), headers=headers, data=body, allow_redirects=False
            )
        except (aiohttp.ClientError, OSError) as error:
            exchange.status_code = 502
            return _error(502, f"the upstream did not answer ({type(error).__name__})")
        # If the client leaves, this is cancelled, and an answer that was not read to its end closes its connection.
        async with answer:
            exchange.start_reply(answer.status, answer.headers)
            reply = _Reply(answer)
            try:
                await reply.prepare(request)
                async for chunk in answer.content.iter_any():
                    exchange.add_to_reply(chunk)
                    if answer.content.at_eof():
                        exchange.end_reply()
                    await reply.write(chunk)
                exchange.end_reply()
                await reply.write_eof()
            except (aiohttp.ClientError, OSError):
                # A reply that broke off must not look whole to the client.
                if request.transport:
                    request.transport.close()
        return reply

    async def _body(
        self, request: web.Request, exchange: Exchange, asks_usage: bool
    ) -> bytes | AsyncIterator[bytes] | None:
        """It is held back only to ask for usage, and then no further than the limit."""
        if not request.body_exists:
            return None
        held, content = [], request.content
        while (asks_usage or content.is_eof()) and not exchange.request.is_too_long and not content.at_eof():
            held.append(await content.readany())
            exchange.request.add(held[-1])
        if content.at_eof() and (asks_usage or request.content_length is not None):
            body = b"".join(held)
            return _asking_for_usage(body) if asks_usage and not exchange.request.is_too_long else body

        async def chunks() -> AsyncIterator[bytes]:
            while held:
                yield held.pop(0)
            async for chunk in content.iter_any():
                exchange.request.add(chunk)
                yield chunk

        return chunks()


def _asking_for_usage(body: bytes) -> bytes:
    """Every other field keeps its bytes."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        fields = _decode_object(body)
        options = msgspec.json.decode(fields.get("stream_options", b"null"), type=dict | None) or {}
        if bytes(fields.get("stream", b"")) == b"true" and not options.get("include_usage"):
            return msgspec.json.encode({**fields, "stream_options": options | {"include_usage": True}})
    return body


def _end_to_end(headers: CIMultiDictProxy[str], *others: str) -> CIMultiDict[str]:
    kept = headers.copy()
    listed = (name.strip() for value in headers.getall("connection", ()) for name in value.split(","))
    for name in (*_HOP_BY_HOP, *listed, *others):
        kept.popall(name, None)
    return kept


def _error(status: int, cause: str) -> web.Response:
    """In a shape that OpenAI's clients and Anthropic's both read."""
    error = {"type": "api_error", "message": f"mrc record: {cause}."}
    return web.json_response({"type": "error", "error": error}, status=status)

"""A stand-in for an LLM server, the proxy in front of it, and a client. All are on the loopback."""

import http.client
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import urlsplit

import mrc

APIS = ("chat/completions", "completions", "messages", "responses")
PATIENCE_S = 30


def body_of(api, turns, system="Be brief.", **more):
    """`turns` are the user's and the assistant's in turn."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    prompts = {
        "chat/completions": {"messages": [{"role": "system", "content": system}, *messages]},
        "completions": {"prompt": system + "".join(turns)},
        "messages": {"system": system, "messages": messages},
        "responses": {"instructions": system, "input": messages},
    }
    return {"model": "m"} | prompts[api] | more


def answer(api, text, prompt_tokens, cached_tokens, identity="resp_1"):
    """The whole reply, and its events. Only the last of an OpenAI-style stream has the usage."""
    written, words = len(text) // 4, [text[: len(text) // 2], text[len(text) // 2 :]]
    if api == "messages":
        usage = {"input_tokens": prompt_tokens - cached_tokens, "cache_read_input_tokens": cached_tokens}
        whole = {"model": "m", "role": "assistant", "content": [{"type": "text", "text": text}]}
        return whole | {"stop_reason": "end_turn", "usage": usage | {"output_tokens": written}}, [
            {"type": "message_start", "message": {"model": "m", "content": [], "usage": usage | {"output_tokens": 1}}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            *({"type": "content_block_delta", "index": 0, "delta": {"text": word}} for word in words),
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": written}},
        ]
    details = {"cached_tokens": cached_tokens}
    if api == "responses":
        usage = {"input_tokens": prompt_tokens, "output_tokens": written, "input_tokens_details": details}
        output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}]
        whole = {"id": identity, "model": "m", "status": "completed", "output": output, "usage": usage}
        deltas = ({"type": "response.output_text.delta", "delta": word} for word in words)
        return whole, [{"type": "response.created"}, *deltas, {"type": "response.completed", "response": whole}]

    def said(name, part, reason=None):
        choice = {"text": part} if api == "completions" else {name: {"role": "assistant", "content": part}}
        return {"model": "m", "choices": [choice | {"index": 0, "finish_reason": reason}]}

    usage = {"usage": {"prompt_tokens": prompt_tokens, "completion_tokens": written, "prompt_tokens_details": details}}
    events = [said("delta", ""), said("delta", words[0]), said("delta", words[1], "stop"), {"choices": []} | usage]
    return said("message", text, "stop") | usage, events


def as_stream(events):
    return [f"data: {json.dumps(event)}\n\n".encode() for event in events]


class Request(NamedTuple):
    method: str
    target: str
    headers: list
    body: bytes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.server.on_head(self)
        if self.headers["Transfer-Encoding"]:
            sizes = iter(lambda: int(self.rfile.readline(), 16), 0)
            body = b"".join(self.rfile.read(size + 2)[:-2] for size in sizes)
            self.rfile.readline()
        else:
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.seen.append(Request(self.command, self.requestline.split()[1], self.headers.items(), body))
        self.server.respond(self, body)

    do_GET = do_HEAD = do_DELETE = do_POST  # noqa: N815

    def start(self, status=200, headers=(), length=None):
        self.send_response_only(status)
        framing = ("Transfer-Encoding", "chunked") if length is None else ("Content-Length", length)
        for name, value in (*headers, framing):
            self.send_header(name, value)
        self.end_headers()

    def whole(self, body, status=200, headers=(("Content-Type", "application/json"),)):
        self.start(status, headers, len(body))
        self.wfile.write(body * (self.command != "HEAD"))

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


class StandIn(ThreadingHTTPServer):
    """Its model counts four bytes as a token, and caches the last prompt and reply. A test may replace `respond`."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.seen, self.counted, self._cached = f"http://127.0.0.1:{self.server_port}", [], [], ""
        self.reply = "It is as you say, for the most part. " * 4
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def on_head(self, handler):
        pass

    def handle_error(self, *_):
        pass

    def respond(self, handler, body):
        api, request = next(api for api in APIS if handler.path.endswith(api)), json.loads(body)
        said = (message["content"] for message in request.get("messages", request.get("input", ())))
        text = request.get("prompt") or request.get("system", request.get("instructions", "")) + "".join(said)
        counts = len(text) // 4, sum(takewhile(bool, map(str.__eq__, text, self._cached))) // 4
        self._cached = text + self.reply
        self.counted.append((*counts, len(self.reply) // 4))
        whole, events = answer(api, self.reply, *counts)
        if not request.get("stream"):
            return handler.whole(json.dumps(whole).encode())
        has_usage = "completions" not in api or request.get("stream_options", {}).get("include_usage")
        handler.start(200, [("Content-Type", "text/event-stream")])
        for data in (*as_stream(events if has_usage else events[:-1]), b""):
            handler.chunk(data)

    def close(self):
        self.shutdown()
        self.server_close()


class Reply(NamedTuple):
    status: int
    headers: list
    body: bytes


def connect(url):
    return http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE_S)


def call(url, target, body=None, headers=None, method="POST"):
    connection = connect(url)
    try:
        connection.request(method, target, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        response = connection.getresponse()
        return Reply(response.status, response.getheaders(), response.read())
    finally:
        connection.close()


class Proxy:
    """`mrc.record` in a thread."""

    def __init__(self, upstream, folder, **options):
        self.out, self._stop, listening = folder / "out", threading.Event(), Future()
        settings = {"out": self.out, "key": folder / "key", "listen": 0, "stop": self._stop} | options
        self._running = ThreadPoolExecutor(1).submit(
            mrc.record, upstream=upstream, on_listening=listening.set_result, **settings
        )
        self.url = listening.result(PATIENCE_S)

    def stop(self):
        self._stop.set()
        return self._running.result(PATIENCE_S)

    def rows(self):
        self.stop()
        return rows_in(self.out)


def rows_in(folder):
    return [json.loads(line) for path in sorted(folder.iterdir()) for line in path.read_bytes().splitlines()]


@contextmanager
def proxy_process(upstream, folder, *flags, **popen):
    words = [
        "record",
        "--upstream",
        upstream,
        "--listen",
        "127.0.0.1:0",
        "--out",
        folder / "out",
        "--key",
        folder / "key",
    ]
    command = [sys.executable, "-m", "mrc", *map(str, words), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen) as process:
        try:
            yield process, process.stderr.readline().split()[2]
        finally:
            process.kill()


def wait_until(condition):
    deadline_s = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline_s, "it did not happen"
        time.sleep(0.01)

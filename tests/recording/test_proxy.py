"""The proxy changes nothing that passes, and goes nowhere but to its upstream."""

import gzip
import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from urllib.parse import urlsplit

import pytest

import mrc
from tests.ingest.logs import column, read
from tests.recording.servers import (
    APIS,
    PATIENCE_S,
    StandIn,
    answer,
    as_stream,
    body_of,
    call,
    connect,
    wait_until,
)

CHAT = "/v1/chat/completions"
HELLO = body_of("chat/completions", ["Hello"])


def without_host(request):
    return request._replace(headers=sorted(pair for pair in request.headers if pair[0] != "Host"))


def test_every_api_passes_unchanged_and_its_usage_is_recorded(upstream, start):
    proxy, expected = start(), []
    for api in APIS:
        for more in ({}, {"stream": True, "stream_options": {"include_usage": True}}):
            arguments = f"/v1/{api}", body_of(api, ["Why? " * 50], **more), {"Authorization": "Bearer a", "X-Own": "b"}
            direct = [call(upstream.url, *arguments) for _ in range(2)][1]
            assert call(proxy.url, *arguments) == direct
            assert without_host(upstream.seen[-1]) == without_host(upstream.seen[-2])
            expected.append(upstream.counted[-1])
    assert proxy.stop().recorded == 8
    trace = read(proxy.out)
    counts = (column(trace, f"{name}_tokens") for name in ("input", "cached", "output"))
    assert list(zip(*counts, strict=True)) == expected
    assert column(trace, "stop_reason") == ["stop"] * 4 + ["end_turn"] * 2 + ["stop"] * 2
    assert [ttft_s is not None for ttft_s in column(trace, "ttft_s")] == [False, True] * 4


def test_errors_redirects_cookies_and_other_calls_pass_unchanged(upstream, start):
    with closing(StandIn()) as elsewhere:
        proxy = start()
        headers = [
            ("Location", elsewhere.url + CHAT),
            ("Set-Cookie", "a=1"),
            ("Set-Cookie", "b=2"),
            ("Retry-After", "3"),
        ]
        for status, method, target in [
            (429, "POST", CHAT),
            (500, "POST", CHAT),
            (307, "POST", CHAT),
            (302, "GET", "/v1/models?a=%2F+b&&c"),
            (200, "HEAD", "/a%0Ab/../c"),
            (200, "POST", "/v1/embeddings"),
        ]:
            upstream.respond = lambda handler, _, status=status: handler.whole(b"\xffno", status, headers)
            body = HELLO if method == "POST" else None
            assert call(proxy.url, target, body, method=method) == call(upstream.url, target, body, method=method)
            assert without_host(upstream.seen[-1]) == without_host(upstream.seen[-2])
        assert [row["status_code"] for row in proxy.rows()] == [429, 500, 307]
        assert elsewhere.seen == []


def test_no_target_or_variable_leads_to_another_server(upstream, start, monkeypatch):
    with closing(StandIn()) as elsewhere:
        monkeypatch.setenv("HTTP_PROXY", elsewhere.url)
        monkeypatch.delenv("NO_PROXY", raising=False)
        proxy, other = start(), elsewhere.url.removeprefix("http://")
        for target in (elsewhere.url + CHAT, f"//{other}{CHAT}", f"/@{other}{CHAT}"):
            assert call(proxy.url, target, HELLO, {"Host": other}).status == 200
            assert ("Host", upstream.url.removeprefix("http://")) in upstream.seen[-1].headers
        assert call(proxy.url, other, method="CONNECT").status >= 400
        assert (len(upstream.seen), elsewhere.seen) == (3, [])


def test_the_upstreams_path_is_put_in_front_once_and_cannot_be_left(upstream, start):
    proxy = start(upstream.url + "/v1/")
    assert [call(proxy.url, target, HELLO).status for target in (CHAT, "/chat/completions")] == [200, 200]
    assert [call(proxy.url, f"/v1/{dots}/admin", HELLO).status for dots in ("..", "%2e%2E")] == [400, 400]
    assert [request.target for request in upstream.seen] == [CHAT, CHAT]


def test_each_chunk_arrives_before_the_next_is_sent_both_ways(upstream, start):
    has_head, arrived = threading.Event(), threading.Semaphore(0)
    chunks = as_stream(answer("chat/completions", "Hello there", 9, 0)[1])

    def respond(handler, _):
        handler.start()
        for data in (*chunks, b""):
            assert arrived.acquire(timeout=PATIENCE_S)
            handler.chunk(data)

    def halves():
        yield json.dumps(HELLO).encode()[:20]
        assert has_head.wait(PATIENCE_S)
        yield json.dumps(HELLO).encode()[20:]

    upstream.respond, upstream.on_head, proxy = respond, lambda _: has_head.set(), start()
    with closing(connect(proxy.url)) as connection:
        connection.request("POST", CHAT, halves())
        response = connection.getresponse()
        for data in (*chunks, b""):
            arrived.release()
            assert response.read(len(data) or None) == data
    (row,) = proxy.rows()
    assert json.loads(upstream.seen[0].body) == HELLO and 0 < row["ttft_s"] < row["e2e_s"]


@pytest.mark.parametrize("has_begun", [False, True], ids=["before the reply", "during it"])
def test_a_client_that_leaves_closes_the_upstreams_connection(upstream, start, has_begun):
    is_closed = threading.Event()

    def respond(handler, _):
        if has_begun:
            handler.start()
            handler.chunk(b"data: {}\n\n")
        if handler.connection.recv(1) == b"":
            is_closed.set()

    upstream.respond, proxy = respond, start()
    with closing(connect(proxy.url)) as connection:
        connection.request("POST", CHAT, json.dumps(HELLO))
        wait_until(lambda: upstream.seen)
        assert not has_begun or connection.getresponse().readline() == b"data: {}\n"
    assert is_closed.wait(PATIENCE_S)
    assert [row["status"] for row in proxy.rows()] == ["cancelled"]


def test_a_reply_that_breaks_off_does_so_for_the_client_and_a_missing_upstream_is_a_502(upstream, start):
    def respond(handler, _):
        handler.start()
        handler.chunk(b"data: {}\n\n")
        handler.connection.shutdown(socket.SHUT_RDWR)

    upstream.respond, proxy = respond, start()
    with pytest.raises(http.client.IncompleteRead):
        call(proxy.url, CHAT, HELLO)
    upstream.close()
    reply = call(proxy.url, CHAT, HELLO)
    assert reply.status == 502 and "did not answer" in json.loads(reply.body)["error"]["message"]


@pytest.mark.parametrize("text", ["Hello", "a" * 2_000_000], ids=["at once", "in parts"])
def test_a_kept_connection_that_the_upstream_has_given_up_fails_no_request(upstream, start, text):
    def serve_once(handler):
        if hasattr(handler, "is_used"):
            handler.connection.shutdown(socket.SHUT_RDWR)
            raise ConnectionError
        handler.is_used = True

    upstream.on_head, proxy, body = serve_once, start(), body_of("chat/completions", [text])
    assert [call(proxy.url, CHAT, body).status for _ in range(4)] == [200] * 4
    assert [json.loads(request.body) for request in upstream.seen] == [body] * 4 and proxy.stop().recorded == 4


def test_a_request_that_breaks_the_upstream_is_sent_at_most_twice(upstream, start):
    proxy, together, usual = start(), threading.Barrier(4), upstream.respond

    def hang_up(handler, _):
        handler.connection.shutdown(socket.SHUT_RDWR)

    upstream.respond = hang_up
    assert (call(proxy.url, CHAT, HELLO).status, len(upstream.seen)) == (502, 1)
    upstream.respond = lambda *request: (together.wait(PATIENCE_S), usual(*request))
    with ThreadPoolExecutor(4) as clients:
        assert {reply.status for reply in clients.map(call, [proxy.url] * 4, [CHAT] * 4, [HELLO] * 4)} == {200}
    upstream.respond = hang_up
    assert (call(proxy.url, CHAT, HELLO).status, len(upstream.seen)) == (502, 1 + 4 + 2)


@pytest.mark.parametrize(("is_done", "is_packed"), [(True, False), (False, True)])
def test_a_client_that_leaves_at_the_last_event_got_all_and_one_that_leaves_sooner_is_recorded(
    upstream, start, is_done, is_packed
):
    data = b"".join(as_stream(answer("chat/completions", "Hello", 9, 0)[1])) + b"data: [DONE]\n\n" * is_done
    data = gzip.compress(data)[:-12] if is_packed else data

    def respond(handler, _):
        handler.start(headers=[("Content-Encoding", "gzip")] * is_packed)
        handler.chunk(data)
        handler.connection.recv(1)

    upstream.respond, proxy = respond, start()
    with closing(connect(proxy.url)) as connection:
        connection.request("POST", CHAT, json.dumps(HELLO))
        assert connection.getresponse().read(len(data)) == data
    (row,) = proxy.rows()
    assert (row["status"], "e2e_s" in row) == (("ok", True) if is_done else ("cancelled", False))


def raw_request(proxy, body, version="1.1", headers="", length=None):
    raw = socket.create_connection(("127.0.0.1", urlsplit(proxy.url).port), PATIENCE_S)
    head = f"POST {CHAT} HTTP/{version}\r\nHost: h\r\n{headers}Content-Length: {length or len(body)}"
    raw.sendall(f"{head}\r\n\r\n{body}".encode())
    return raw


def test_a_stream_to_an_old_client_ends_and_repeated_headers_pass(upstream, start):
    headers = "Connection: keep-alive\r\nX-A: 1\r\nx-a: 2\r\n"
    with raw_request(start(), json.dumps(HELLO | {"stream": True}), "1.0", headers) as raw:
        assert b'"stop"' in raw.makefile("rb").read()
    assert [value for name, value in upstream.seen[0].headers if name.lower() == "x-a"] == ["1", "2"]


def test_an_upload_may_end_after_the_stop_and_one_that_is_given_up_is_no_dropped_record(upstream, start):
    heads, body, proxy = threading.Semaphore(0), json.dumps(HELLO), start()
    upstream.on_head = lambda _: heads.release()
    given_up, slow = (raw_request(proxy, body[:9], length=len(body)) for _ in range(2))
    with slow, ThreadPoolExecutor(1) as stopper:
        assert heads.acquire(timeout=PATIENCE_S) and heads.acquire(timeout=PATIENCE_S)
        given_up.close()
        stopping = stopper.submit(proxy.stop)
        assert not wait([stopping], 0.3).done
        slow.sendall(body[9:].encode())
        assert slow.recv(12) == b"HTTP/1.1 200" and stopping.result().dropped == {}
    assert sorted(row["status"] for row in proxy.rows()) == ["failed", "ok"]


def test_usage_in_streams_is_asked_for_only_when_told(upstream, start, tmp_path):
    streamed = HELLO | {"stream": True, "stream_options": {"own": 1}}
    plain = start(out=tmp_path / "plain")
    call(plain.url, CHAT, streamed)
    asking = start(stream_usage=True)
    others = [(CHAT, HELLO), ("/v1/messages", body_of("messages", ["Hi"], stream=True))]
    for target, body in [(CHAT, streamed), *others]:
        call(asking.url, target, body)
    first, second, *rest = (request.body for request in upstream.seen)
    assert [first, *rest] == [json.dumps(body).encode() for body in (streamed, *(body for _, body in others))]
    assert json.loads(second) == streamed | {"stream_options": {"own": 1, "include_usage": True}}
    assert all("usage" in row for row in asking.rows())
    plain.stop()
    assert "calls-without-usage" in mrc.analyze(tmp_path / "plain", sizes=10)["warning_codes"]


def test_packed_bodies_pass_as_they_are_and_are_read_up_to_the_limit(upstream, start):
    packed = gzip.compress(json.dumps(answer("chat/completions", "Hello", 77, 0)[0]).encode())
    upstream.respond = lambda handler, _: handler.whole(packed, headers=[("Content-Encoding", "gzip")])
    proxy = start(max_body=5000)
    for text in ("Hello", "o" * 6000):
        body = gzip.compress(json.dumps(body_of("chat/completions", [text])).encode())
        assert (call(proxy.url, CHAT, body, {"Content-Encoding": "gzip"}).body, upstream.seen[-1].body) == (
            packed,
            body,
        )
    assert proxy.rows()[0]["usage"]["prompt_tokens"] == 77 and proxy.stop().dropped == {"too-long": 1}


@pytest.mark.parametrize("stream_usage", [False, True])
def test_a_body_past_the_limit_is_passed_on_unrecorded_and_counted(upstream, start, stream_usage):
    proxy, long = start(max_body="100kB", stream_usage=stream_usage), body_of("chat/completions", ["a" * 3_000_000])
    assert call(proxy.url, CHAT, long).status == call(proxy.url, CHAT, HELLO).status == 200
    upstream.reply = "b" * 200_000
    assert upstream.reply.encode() in call(proxy.url, CHAT, HELLO).body
    assert json.loads(upstream.seen[0].body) == long
    assert (proxy.stop().recorded, proxy.stop().dropped) == (1, {"too-long": 2})
    assert any("(too-long), which lowers the hit rate: 2 " in text for text in read(proxy.out).provenance.warnings)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--upstream", "127.0.0.1:8000"], "starts with http://"),
        (["--upstream", "http://me:hunter2@127.0.0.1:8000"], "no user, password or query"),
        (["--upstream", "http://localhost:8100"], "would call itself"),
        (["--listen", "127.0.0.1"], "HOST:PORT"),
        (["--label", "colour=X-Colour"], "unknown --label field"),
        (["--listen", "0", "--key", "out/deep/key"], "lies in the output"),
        (["--listen", "0", "--key", "short"], "at least 16 bytes"),
        (["--listen", "0", "--out", "short"], "cannot record there"),
    ],
)
def test_bad_settings_are_refused_at_the_start(run, upstream, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short").write_text("abc")
    done = run("record", "--upstream", upstream.url, "--out", "out", "--key", "key", *flags, status=2)
    assert message in done.stderr and "hunter2" not in done.output


def test_a_port_in_use_is_refused(run, upstream, tmp_path):
    flags = "--upstream", "http://127.0.0.1:1", "--out", tmp_path / "out", "--listen", upstream.server_port
    assert "cannot listen on 127.0.0.1" in run("record", *flags, status=2).stderr

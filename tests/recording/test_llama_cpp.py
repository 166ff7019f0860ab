"""Against a real engine. docs/contributing.md says how to start it."""

import json
import os
import re
import time

import pytest

import mrc
from tests.ingest.logs import column, read
from tests.recording.servers import APIS, body_of, call

SERVER = os.environ.get("MRC_TEST_LLAMA_URL")
pytestmark = pytest.mark.skipif(not SERVER, reason="needs a llama.cpp server on this machine, at MRC_TEST_LLAMA_URL")
SYSTEM = "You are a guide to the rivers of Europe. Answer in one sentence, and name the country. " * 45
#: It opens each prompt backwards, so that a server which has seen these tests starts cold.
STARTED = str(time.time_ns())[::-1]
RIVERS = "Danube", "Rhine", "Loire", "Elbe", "Tagus", "Po", "Vistula", "Thames"
#: What differs between any two calls: ids, times and speeds.
VOLATILE = re.compile(rb'"(\w*id|created\w*|completed_at|\w+_ms|\w+_per_second)":("[^"]*"|[\d.e+-]+|null)')


def request(api, turns, stream):
    limit = {"max_output_tokens" if api == "responses" else "max_tokens": 16, "temperature": 0}
    usage = {"stream_options": {"include_usage": True}} if stream and "completions" in api else {}
    body = body_of(api, turns, f"{STARTED}, {api}, {stream}: {SYSTEM}", stream=stream, **limit, **usage)
    for item in body.get("input", ()):
        item["type"] = "message"
    return body


def counts_and_text(reply):
    """The server's own prompt, cached and output tokens, and what it said."""
    text = reply.body.decode()

    def last(name):
        return int((re.findall(rf'"{name}":(\d+)', text) or [0])[-1])

    cached = last("cached_tokens") + last("cache_read_input_tokens")
    prompt = last("prompt_tokens") + last("input_tokens") + last("cache_read_input_tokens")
    said = re.findall(r'"delta":("(?:[^"\\]|\\.)*")', text) or re.findall(
        r'"(?:content|text)":("(?:[^"\\]|\\.)*")', text
    )
    return (prompt, cached, last("completion_tokens") + last("output_tokens")), "".join(map(json.loads, said))


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", APIS)
def test_replies_usage_and_the_ceiling_are_the_servers(start, api, stream):
    proxy, turns, counts = start(SERVER), [], []
    for river in RIVERS:
        turns.append(f"\nWhere does the {river} rise, and into which sea does it flow?\n")
        counted, said = counts_and_text(call(proxy.url, f"/v1/{api}", request(api, turns, stream)))
        turns.append(said)
        counts.append(counted)
    proxy.stop()
    trace = read(proxy.out)
    assert (
        list(zip(*(column(trace, f"{name}_tokens") for name in ("input", "cached", "output")), strict=True)) == counts
    )
    reported = sum(cached for _, cached, _ in counts) / sum(prompt for prompt, _, _ in counts)
    ceilings = [mrc.analyze(proxy.out, block_size=size)["summary"]["ceiling_hit_ratio"] for size in (None, 1)]
    print(f"{api}: reported {reported:.1%}, ceiling {ceilings[0]:.1%}, by single tokens {ceilings[1]:.1%}")
    assert ceilings == pytest.approx([reported] * 2, abs=0.05) and reported > 0.7

    proxy, body = start(SERVER), request(api, turns[:1], stream)
    _, direct, passed = (call(url, f"/v1/{api}", body) for url in (SERVER, SERVER, proxy.url))
    assert (passed.status, VOLATILE.sub(b"", passed.body)) == (200, VOLATILE.sub(b"", direct.body))
    assert dict(passed.headers).keys() == dict(direct.headers).keys() - {"Keep-Alive", "Connection"}

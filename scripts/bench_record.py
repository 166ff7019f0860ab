"""What `mrc record` adds to the first byte, against the same client and upstream without it, and its memory.

Usage: python scripts/bench_record.py [REQUESTS]      REQUESTS, 100,000 by default, are sent for the memory.

The client and the upstream are bare sockets on the loopback, so that most of the machine is left to the proxy. nginx,
if it is installed, is measured beside it as a proxy that records nothing.
"""

import asyncio
import json
import multiprocessing
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from string import Template

import psutil
import uvloop
from measuring import MRC, print_machine, print_table

STREAMS, PROMPT_BYTES, FIRST_BYTE_S = 200, 100_000, 0.1
TOKENS, TOKEN_S, ROUNDS = 30, 0.03, 8
LAST_CHUNK = b"0\r\n\r\n"
#: The memory is measured at a rate that the writer keeps up with, so that it hashes every request.
PAUSE_S = 0.15
NGINX = Template("""
daemon off; master_process off; pid $folder/nginx.pid; error_log stderr; events { worker_connections 4096; }
http {
    access_log off; client_body_buffer_size 256k; upstream model { server 127.0.0.1:$upstream_port; keepalive 400; }
    proxy_http_version 1.1; proxy_set_header Connection ''; proxy_buffering off; proxy_request_buffering off;
    server { listen 127.0.0.1:$port backlog=4096; location / { proxy_pass http://model; } }
}""")


def chunk(event):
    data = f"data: {json.dumps(event)}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(data), data)


HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
TOKEN = chunk({"model": "m", "choices": [{"index": 0, "delta": {"content": " word"}}]})
USAGE = chunk({"choices": [], "usage": {"prompt_tokens": PROMPT_BYTES // 4, "completion_tokens": TOKENS}})
TEXT = ("The quick brown fox jumps over the lazy dog. " * 3000)[: PROMPT_BYTES // 20]


def request(path, number):
    turns = [{"role": ("assistant", "user")[turn % 2], "content": f"{number} {TEXT}"} for turn in range(20)]
    body = json.dumps({"model": "m", "stream": True, "messages": turns}).encode()
    return b"POST /%b/chat/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%b" % (path, len(body), body)


async def answer(reader, writer):
    try:
        while head := await reader.readuntil(b"\r\n\r\n"):
            await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            is_paced = b"/paced/" in head
            await asyncio.sleep(FIRST_BYTE_S)
            writer.write(HEAD + TOKEN)
            for _ in range((TOKENS - 1) * is_paced):
                await asyncio.sleep(TOKEN_S)
                writer.write(TOKEN)
            writer.write(USAGE + LAST_CHUNK)
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


def run_upstream(listener):
    async def serve():
        await (await asyncio.start_server(answer, sock=listener, limit=2**18, backlog=4096)).serve_forever()

    uvloop.run(serve())


async def first_byte_s(connection, data):
    reader, writer = connection
    sent_s = time.perf_counter()
    writer.write(data)
    head = await reader.readuntil(b"data:")
    waited_s = time.perf_counter() - sent_s
    assert head.startswith(b"HTTP/1.1 200"), head
    await reader.readuntil(LAST_CHUNK)
    return waited_s


async def drive(port, path, rounds, *, spread_s=0.0, pause_s=0.0, together=False):
    """Each stream's times but its first, which opens the proxy's connection to the upstream."""
    connections = [await asyncio.open_connection("127.0.0.1", port) for _ in range(STREAMS)]
    barrier = asyncio.Barrier(STREAMS if together else 1)

    async def stream(number):
        data, times_s = request(path, number), []
        await asyncio.sleep(spread_s * number / STREAMS)
        for _ in range(rounds):
            await barrier.wait()
            times_s.append(await first_byte_s(connections[number], data))
            await asyncio.sleep(pause_s)
        connections[number][1].close()
        return times_s[1:]

    return [time_s for times_s in await asyncio.gather(*map(stream, range(STREAMS))) for time_s in times_s]


@contextmanager
def recording(upstream_port, folder):
    """The proxy's process and port, and a dict that gets its result at the end."""
    flags = ["--upstream", f"http://127.0.0.1:{upstream_port}", "--listen", "0", "--out", folder / "out", "--json"]
    command, result = [*MRC, "record", *flags, "--key", folder / "key"], {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as proxy:
        try:
            port = int(re.search(r":(\d+) ", proxy.stderr.readline())[1])
            time.sleep(1)
            yield psutil.Process(proxy.pid), port, result
        finally:
            proxy.terminate()
        result |= json.loads(proxy.communicate()[0])


@contextmanager
def nginx(upstream_port, folder):
    """Its port by its name, if it is installed."""
    if not shutil.which("nginx"):
        yield {}
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(NGINX.substitute(folder=folder, port=port, upstream_port=upstream_port))
    with subprocess.Popen(["nginx", "-c", folder / "nginx.conf"]) as peer:
        try:
            yield {"nginx": port}
        finally:
            peer.terminate()


def latency_rows(ports):
    """The first of `ports` is the upstream's own."""
    whole_s = FIRST_BYTE_S + TOKENS * TOKEN_S
    loads = {"One starts as another ends": {"spread_s": whole_s}, "All start in the same instant": {"together": True}}
    for load, pacing in loads.items():
        times_s = {name: [] for name in ports}
        for name in [*ports] * 3:
            times_s[name] += uvloop.run(drive(ports[name], b"paced", ROUNDS, **pacing))
        direct_s = statistics.median(next(iter(times_s.values())))
        for name, found_s in times_s.items():
            median_s, p99_s = statistics.median(found_s), statistics.quantiles(found_s, n=100)[-1]
            yield [load, name, f"{1000 * median_s:.1f}", f"{median_s / direct_s:.3f}", f"{1000 * p99_s:.1f}"]


def memory_rows(proxy, port, requests):
    processes, rounds = [proxy, *proxy.children()], requests // STREAMS // 10
    for tenth in range(1, 11):
        started_s = time.perf_counter()
        uvloop.run(drive(port, b"quick", rounds, spread_s=FIRST_BYTE_S + PAUSE_S, pause_s=PAUSE_S))
        rate, sent = rounds * STREAMS / (time.perf_counter() - started_s), tenth * rounds * STREAMS
        cells = [f"{process.memory_info().rss / 2**20:.0f}" for process in processes]
        cells += [f"{1000 * sum(process.cpu_times()[:2]) / sent:.2f}" for process in processes]
        yield [f"{sent:,}", f"{rate:,.0f}", *cells]


if __name__ == "__main__":
    print_machine()
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener, tempfile.TemporaryDirectory() as scratch:
        multiprocessing.Process(target=run_upstream, args=(listener,), daemon=True).start()
        upstream = listener.getsockname()[1]
        with nginx(upstream, Path(scratch)) as peers, recording(upstream, Path(scratch)) as (_, port, result):
            rows = latency_rows({"none": upstream, **peers, "mrc record": port})
            print_table([f"{STREAMS} streams", "Proxy", "First byte p50, ms", "Ratio", "p99, ms"], rows)
        print(f"Recorded {result['recorded']:,}, dropped {result['dropped']}\n")
        with recording(upstream, Path(scratch)) as (proxy, port, result):
            columns = ["Proxy, MiB", "Writer, MiB", "Proxy, CPU ms each", "Writer, CPU ms each"]
            rows = memory_rows(proxy, port, int(sys.argv[1]) if sys.argv[1:] else 100_000)
            print_table(["Requests", "A second", *columns], rows)
        print(f"Recorded {result['recorded']:,}, dropped {result['dropped']}")

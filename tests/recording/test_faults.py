"""What is kept secret, and what survives a full disk, a full queue or a kill."""

import base64
import json
import os
import signal
import socket
import stat
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlsplit

import psutil
import pytest

import mrc
from tests.ingest.logs import codes, read, reused
from tests.recording.servers import APIS, PATIENCE_S, answer, body_of, call, connect, proxy_process, rows_in, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
CHAT, SECRET = "/v1/chat/completions", "opensesame"
LONG = body_of("chat/completions", ["Tell me more. " * 200])


def lines_in(folder):
    return sum(path.read_bytes().count(b"\n") for path in folder.iterdir())


def test_a_planted_secret_is_nowhere_in_the_output_or_the_logs(upstream, tmp_path):
    headers = dict.fromkeys(["Authorization", "X-Api-Key", "Cookie", "X-Session", "User-Agent"], SECRET)
    fields = dict.fromkeys(["user", "cache_salt", "session_id", "previous_response_id", "priority", SECRET], SECRET)
    fields |= {"metadata": {"user_id": SECRET}, "tools": [{"name": SECRET}], "cache_control": {"ttl": SECRET}}
    flags = "--label", "tenant=Authorization", "--label", "conversation=X-Session", "--json"
    upstream.reply = f"It is {SECRET}. " * 9
    with proxy_process(upstream.url, tmp_path, *flags) as (process, url):
        for api in APIS:
            for stream in (False, True):
                reply = call(url, f"/v1/{api}", body_of(api, [SECRET], SECRET, stream=stream, **fields), headers)
                assert SECRET.encode() in reply.body
        odd = answer("completions", SECRET, 5, 0, SECRET)[0] | {"model": f"the {SECRET}", "stop_reason": SECRET}
        odd["choices"][0] |= {"finish_reason": SECRET, "token_ids": [987654321]}
        odd["usage"] |= {SECRET: 1, "prompt_tokens_details": {"cached_tokens": SECRET}}
        for status, body in [
            (200, {"prompt": [987654321] * 40}),
            (400, {"model": SECRET, "prompt": SECRET}),
            (200, {"messages": [{SECRET: SECRET}]}),
            (200, f'{{"messages": {SECRET}'),
        ]:
            upstream.respond = lambda handler, _, status=status: handler.whole(
                json.dumps(odd).encode(), status, [("Set-Cookie", SECRET)]
            )
            assert call(url, f"/{SECRET}/completions?key={SECRET}", body, headers).status == status
        with socket.create_connection(("127.0.0.1", urlsplit(url).port), PATIENCE_S) as raw:
            raw.sendall(f"POST / HTTP/1.1\r\nBroken {SECRET}\r\n\r\n".encode())
            assert b" 400 " in raw.recv(100)
        process.terminate()
        printed, logged = process.communicate(timeout=PATIENCE_S)
    assert (process.returncode, json.loads(printed)["recorded"], json.loads(printed)["dropped"]) == (
        0,
        10,
        {"unreadable": 2},
    )
    hashes = b"".join(
        base64.b64decode(row["prefixes"]["hashes"]) for row in rows_in(tmp_path / "out") if "prefixes" in row
    )
    everything = (
        b"".join(path.read_bytes() for path in (tmp_path / "out").iterdir()) + (printed + logged).encode() + hashes
    )
    for secret in (
        SECRET.encode(),
        b"987654321",
        (987654321).to_bytes(4, "little"),
        (tmp_path / "key").read_bytes().strip(),
    ):
        assert secret not in everything


def test_after_a_kill_the_folder_reads_and_a_restart_keeps_the_key(upstream, tmp_path):
    for requests in (5, 10):
        with proxy_process(upstream.url, tmp_path, "--rotate", "500", start_new_session=True) as (process, url):
            for _ in range(5):
                call(url, CHAT, LONG)
            wait_until(lambda requests=requests: lines_in(tmp_path / "out") == requests)
            os.killpg(process.pid, signal.SIGKILL)
    files = sorted((tmp_path / "out").iterdir())
    with files[2].open("ab") as file:
        file.write(files[0].read_bytes()[:99])
    trace = read(tmp_path / "out")
    assert len(files) >= 6 and reused(trace)[1:] == [upstream.counted[0][0]] * 9
    assert set(codes(trace)) == {"last-line-cut", "sharing-from-text"}
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600


def test_on_a_full_disk_requests_are_served_and_the_dropped_are_counted(upstream, tmp_path):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux, to limit the files of a running process")
    with proxy_process(upstream.url, tmp_path, "--json") as (process, url):
        call(url, CHAT, LONG)
        wait_until(lambda: lines_in(tmp_path / "out") == 1)
        (writer,) = psutil.Process(process.pid).children()
        resource.prlimit(writer.pid, resource.RLIMIT_FSIZE, (10, resource.RLIM_INFINITY))
        assert call(url, CHAT, LONG).status == 200
        assert "1 disk-full" in process.stderr.readline()
        assert "1-requests-were-not-recorded" in " ".join(read(tmp_path / "out").provenance.warnings)
        resource.prlimit(writer.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        call(url, CHAT, LONG)
        process.send_signal(signal.SIGINT)
        result = json.loads(process.communicate(timeout=PATIENCE_S)[0])
    trace = read(tmp_path / "out")
    assert (result["recorded"], result["dropped"], len(trace)) == (2, {"disk-full": 1}, 2)
    assert set(codes(trace)) == {"unrecorded-requests", "sharing-from-text"}


def test_a_writer_that_hangs_or_dies_delays_no_request(upstream, tmp_path):
    with proxy_process(upstream.url, tmp_path, "--json", "--max-queue", "10kB") as (process, url):
        call(url, CHAT, LONG)
        wait_until(lambda: lines_in(tmp_path / "out") == 1)
        (writer,) = psutil.Process(process.pid).children()
        writer.suspend()
        assert {call(url, CHAT, LONG).status for _ in range(30)} == {200}
        writer.kill()
        wait_until(lambda: call(url, CHAT, LONG) and sum("usage" in row for row in rows_in(tmp_path / "out")) > 1)
        process.terminate()
        result = json.loads(process.communicate(timeout=PATIENCE_S)[0])
    assert result["dropped"]["queue-full"] >= 27 and result["dropped"]["writer-stopped"] >= 1
    assert result["recorded"] + sum(result["dropped"].values()) == len(upstream.seen)
    told = sum(sum(row.get("unrecorded", {}).values()) for row in rows_in(tmp_path / "out"))
    assert told == sum(result["dropped"].values())


def test_a_second_interrupt_ends_running_requests_and_keeps_their_records(upstream, tmp_path):
    upstream.respond = lambda handler, _: handler.connection.recv(1)
    with proxy_process(upstream.url, tmp_path) as (process, url), closing(connect(url)) as connection:
        connection.request("POST", CHAT, json.dumps(LONG))
        wait_until(lambda: upstream.seen)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: all(each.status != "LISTEN" for each in psutil.Process(process.pid).net_connections()))
        process.send_signal(signal.SIGINT)
        assert "Recorded 1 requests" in process.communicate(timeout=PATIENCE_S)[0] and process.returncode == 0


def test_the_default_address_is_the_loopback_and_the_default_key_is_the_users(start, tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_config_path", lambda name: tmp_path / "config" / name)
    result = start(key=None).stop()
    assert result.key == str(tmp_path / "config/mrc/record.key") and result.url.startswith("http://127.0.0.1:")
    assert mrc.options.recording.RecordOptions(upstream=result.url, out="x").listen == ("127.0.0.1", 8100)


def test_a_server_that_loads_the_recorder_imports_nothing_heavy():
    code = "import sys, mrc.recording; print(*{'numpy', 'pyarrow', 'numba', 'aiohttp'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""

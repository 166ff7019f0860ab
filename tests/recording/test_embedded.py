"""The recorder as an ASGI middleware and as a LiteLLM callback."""

import asyncio
import json
import os
import pkgutil
import sys
from types import SimpleNamespace

import pytest

import mrc
from mrc.recording import Middleware
from tests.ingest.logs import column, read, reused
from tests.recording.scenes import words
from tests.recording.servers import answer, as_stream, body_of, rows_in

TURNS = [words(100, seed) for seed in range(4)]


@pytest.fixture
def out(tmp_path, monkeypatch):
    for name, value in {"OUT": tmp_path / "out", "KEY": tmp_path / "key", "LABEL": "class=X-Class,node=X-Pod"}.items():
        monkeypatch.setenv(f"MRC_RECORD_{name}", str(value))
    return tmp_path / "out"


async def engine(scope, receive, send):
    if scope["type"] == "lifespan":
        return await send({"type": "lifespan.shutdown.complete"})
    turns = len(json.loads((await receive())["body"] + (await receive())["body"])["messages"])
    await send({"type": "http.response.start", "status": 200, "headers": [(b"x-pod", b"pod-1")]})
    for data in (*as_stream(answer("messages", TURNS[turns], 100 * turns, 0)[1]), b""):
        await send({"type": "http.response.body", "body": data, "more_body": bool(data)})


def serve(app, turns=1, path="/v1/messages", kind="http"):
    body, sent = json.dumps(body_of("messages", TURNS[:turns], "")).encode(), []
    events = iter([{"body": body[:9], "more_body": True}, {"body": body[9:]}])

    async def receive():
        return {"type": "http.request"} | next(events)

    async def send(event):
        sent.append(event)

    asyncio.run(app({"type": kind, "method": "POST", "path": path, "headers": [(b"x-class", b"chat")]}, receive, send))
    return sent


def test_the_middleware_is_loaded_by_name_changes_nothing_and_writes_before_the_server_ends(out):
    app = pkgutil.resolve_name("mrc.recording.Middleware")(app=engine)
    for arguments in ((1,), (3,), (1, "/v1/messages/count_tokens"), (1, "", "lifespan")):
        assert serve(app, *arguments) == serve(engine, *arguments)
    trace = read(out)
    assert reused(trace) == pytest.approx([0, 200], abs=10)
    assert (column(trace, "class"), column(trace, "node")) == (["chat"] * 2, ["pod-1"] * 2)


def test_the_applications_error_passes_through_the_middleware(out):
    async def broken(scope, receive, send):
        raise LookupError

    with pytest.raises(LookupError):
        serve(app := Middleware(broken))
    app.recorder.close()
    assert [row["status_code"] for row in rows_in(out)] == [500]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_worker_records_by_itself(out):
    serve(app := Middleware(engine))
    if not (child := os.fork()):
        try:
            serve(app, 3)
            app.recorder.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    app.recorder.close()
    assert len(read(out)) == len(list(out.iterdir())) == 2


def test_without_a_folder_the_variable_is_named():
    with pytest.raises(mrc.MrcError, match="MRC_RECORD_OUT"):
        Middleware(engine)


def litellm_event(call_type, turns, body=None, **more):
    """What LiteLLM 1.108 passes. It gives the reply as a chat completion, whatever the API."""
    messages = body_of("messages", TURNS[:turns])["messages"]
    payload = {"call_type": call_type, "model": "openai/m", "api_base": "http://me:pw@pod-1:8000/v1", "stream": True}
    payload |= {"startTime": 1.79e9 + turns, "completionStartTime": 1.79e9 + turns + 0.5, "endTime": 1.79e9 + turns + 2}
    payload |= {"response": answer("chat/completions", TURNS[turns], 100 * turns, 7)[0]}
    payload |= {"metadata": {"user_api_key_team_alias": "search"}} | more
    received = body and {"body": body | {"litellm_metadata": object()}, "headers": {"X-Class": "chat"}}
    return {
        "messages": messages,
        "litellm_params": {"proxy_server_request": received},
        "standard_logging_object": payload,
    }


def test_the_litellm_callback_records_calls_of_the_sdk_and_the_proxy(out, monkeypatch):
    monkeypatch.setitem(sys.modules, "litellm.integrations.custom_logger", SimpleNamespace(CustomLogger=object))
    monkeypatch.setenv("MRC_RECORD_LABEL", "class=X-Class")
    monkeypatch.delitem(sys.modules, "mrc.recording.litellm", raising=False)
    callback = pkgutil.resolve_name("mrc.recording.litellm:callback")
    callback.log_success_event(litellm_event("completion", 1), None, None, None)
    for event in (
        litellm_event("aresponses", 3, body_of("responses", TURNS[:3], "")),
        litellm_event("acompletion", 1, cache_hit=True),
        litellm_event("aembedding", 1),
        litellm_event("acompletion", 1, body_of("messages", ["redacted-by-litellm"])),
        {},
    ):
        asyncio.run(callback.async_log_success_event(kwargs=event, response_obj=None, start_time=0, end_time=0))
    callback.recorder.close()
    trace = read(out)
    assert callback.recorder.dropped == {"redacted-by-litellm": 1, "unreadable": 1}
    assert reused(trace) == pytest.approx([0, 200], abs=10) and column(trace, "class") == [None, "chat"]
    found = {name: column(trace, name)[0] for name in ("tenant", "node", "ttft_s", "e2e_s", "cached_tokens")}
    assert found == {"tenant": "search", "node": "pod-1:8000", "ttft_s": 0.5, "e2e_s": 2, "cached_tokens": 7}

"""The recorder as a LiteLLM callback: `callbacks: mrc.recording.litellm.callback` in its proxy's settings."""

from functools import cache
from typing import Any
from urllib.parse import urlsplit

import msgspec
from litellm.integrations.custom_logger import CustomLogger

from mrc.options.recording import RecorderOptions
from mrc.recording.exchange import Exchange
from mrc.recording.outcomes import REDACTED, UNREADABLE
from mrc.recording.recorder import Recorder

__all__ = ["Callback"]

_CALL_TYPES = ("completion", "text_completion", "responses", "anthropic_messages")
#: Of a request, beside its prompt. The rest of what LiteLLM holds has credentials, and objects that are no JSON.
_FIELDS = (
    *("system", "instructions", "tools", "functions", "cache_control", "prompt_cache_options", "cache_salt"),
    *("previous_response_id", "conversation", "store", "priority", "user", "safety_identifier"),
)
#: No header has such a name.
_TEAM, _DEPLOYMENT = "LiteLLM's team", "LiteLLM's deployment"


class Callback(CustomLogger):  # type: ignore[misc]
    """`options` are those of `mrc.recording.Middleware`. The tenant is LiteLLM's team, and the node the API's host."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.recorder = Recorder(RecorderOptions.from_environment(**options))

    def log_success_event(self, kwargs: dict[str, Any], response_obj: Any, start_time: Any, end_time: Any) -> None:
        try:
            payload = kwargs["standard_logging_object"]
            if payload.get("cache_hit") or not payload["call_type"].endswith(_CALL_TYPES):
                return
            exchange = self._exchange(kwargs, payload)
        except Exception:  # LiteLLM would log the error, which may quote the request.
            self.recorder.drop(UNREADABLE)
        else:
            if any(_encode(REDACTED) in chunk for chunk in exchange.request.chunks):
                self.recorder.drop(REDACTED)
            else:
                self.recorder.submit(exchange)

    async def async_log_success_event(
        self, kwargs: dict[str, Any], response_obj: Any, start_time: Any, end_time: Any
    ) -> None:
        self.log_success_event(kwargs, response_obj, start_time, end_time)

    def _exchange(self, kwargs: dict[str, Any], payload: dict[str, Any]) -> Exchange:
        received = (kwargs.get("litellm_params") or {}).get("proxy_server_request") or {}
        metadata, exchange = payload.get("metadata") or {}, self.recorder.begin()
        exchange.label_headers = {"tenant": _TEAM, "node": _DEPLOYMENT, **exchange.label_headers}
        headers = {name.lower(): value for name, value in (received.get("headers") or {}).items()}
        headers[_TEAM] = metadata.get("user_api_key_team_alias") or metadata.get("user_api_key_team_id")
        headers[_DEPLOYMENT] = urlsplit(payload.get("api_base") or "").netloc.rpartition("@")[2]
        exchange.read_headers(exchange.request, headers | {"content-encoding": ""})
        request = _request(kwargs, received.get("body") or {}, payload["call_type"])
        request.setdefault("user", metadata.get("user_api_key_user_id"))
        response = payload["response"] if isinstance(payload.get("response"), dict) else {}
        # Of a stream without usage, one of these may be all zeros.
        usages = metadata.get("usage_object") or {}, response.get("usage") or {}
        usage = next((each for each in usages if each.get("prompt_tokens") or each.get("input_tokens")), None)
        exchange.request.add(_encode(request | {"session_id": payload.get("session_id")}))
        exchange.reply.add(_encode(response | {"model": payload.get("model"), "usage": usage}))
        exchange.time_s, exchange.status_code, exchange.is_whole = payload["startTime"], 200, True
        exchange.e2e_s = payload["endTime"] - exchange.time_s
        exchange.ttft_s = payload["completionStartTime"] - exchange.time_s if payload.get("stream") else None
        return exchange


def _request(kwargs: dict[str, Any], body: dict[str, Any], call_type: str) -> dict[str, Any]:
    """As the proxy's client sent it, or else as the SDK was called. The payload's own copy cuts images short."""
    given = body or kwargs | (kwargs.get("optional_params") or {})
    given = (given.get("extra_body") or {}) | given
    request = {name: given[name] for name in _FIELDS if given.get(name) is not None}
    messages = body.get("messages") or kwargs.get("messages")
    if call_type.endswith("text_completion"):
        return request | {"prompt": body.get("prompt") or messages[0]["content"]}  # type: ignore[index]
    return request | ({"input": body.get("input") or messages} if "responses" in call_type else {"messages": messages})


def _encode(body: object) -> bytes:
    """A client of the SDK may pass a reply back as the Pydantic object that it got."""
    return msgspec.json.encode(body, enc_hook=lambda value: value.model_dump(exclude_none=True))


@cache
def _from_environment() -> Callback:
    return Callback()


def __getattr__(name: str) -> Callback:
    """`callback` is made on first use, so that `Callback` can be imported with no variable set."""
    if name != "callback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _from_environment()

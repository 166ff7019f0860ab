"""LiteLLM's standard logging payload, and the rows of its spend log table."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from mrc.ingest.files.report import BadRecordError
from mrc.ingest.formats.api import OpenAi, usage_fields
from mrc.ingest.job import incomplete_prompts
from mrc.ingest.records.call import Call, named_fields
from mrc.ingest.records.chat import Chat
from mrc.ingest.records.content import Content
from mrc.ingest.records.json_values import Record, as_object, embedded
from mrc.ingest.records.times import epoch_unit, iso_time_s
from mrc.options.reading import SECONDS_PER_UNIT

_CUT = re.compile(
    r"litellm_truncated skipped \d+ chars|\.\.\. ?\(litellm_truncated"
    r"|\.\.\.truncated by litellm|\.\.\. \(truncated \d+ chars\)"
)
_REDACTED = "redacted-by-litellm"
_REMEDY = "Raise MAX_STRING_LENGTH_PROMPT_IN_DB above your longest message, or log through a callback such as s3_v2."
_TENANT_NAMES = ("user_api_key_team_id", "user_api_key_user_id", "user_api_key_hash")


class LiteLlm(OpenAi):
    @staticmethod
    def matches(content: Content) -> bool:
        sample = content.sample
        marks = ("call_type", "response_cost", "completionStartTime", "model_parameters", "cache_hit")
        return sample.has("startTime") and sample.has("prompt_tokens") and sample.has_any(*marks)

    def calls(self, record: Record, line: int, place: str) -> Iterator[Call]:
        if record.get("startTime") is None:
            raise BadRecordError("startTime is missing")
        if str(record.get("cache_hit")).lower() == "true":
            self.report.tally(
                "response-cache-hits", "Requests answered from LiteLLM's own response cache, left out", place
            )
            return
        if re.search("embedding|rerank|moderation|image|speech|transcription|mcp", str(record.get("call_type"))):
            self.report.tally("non-generation-calls", "Calls that generate no text, left out", place)
            return
        metadata = as_object(record.get("metadata"))
        request = as_object(record.get("model_parameters")) | as_object(record.get("proxy_server_request"))
        if messages := embedded(record.get("messages")):
            request["messages"] = messages if isinstance(messages, list) else [messages]
        usage = as_object(metadata.get("usage_object")) or as_object(as_object(record.get("response")).get("usage"))
        # The payload's own counts include cached tokens for every provider.
        counts = named_fields(input_tokens=record.get("prompt_tokens"), output_tokens=record.get("completion_tokens"))
        tenants = (record.get("team_id"), *map(metadata.get, _TENANT_NAMES), record.get("end_user"))
        labels = named_fields(tenant=next(filter(None, tenants), None), node=record.get("api_base"))
        # Without streaming, the completion starts when it ends, which says nothing of the first token.
        is_streamed = record.get("completionStartTime") != record.get("endTime")
        ttft_s = _seconds_until(record, "completionStartTime") if is_streamed else None
        labels |= named_fields(ttft_s=ttft_s, e2e_s=_seconds_until(record, "endTime"))
        unwrapped = record | {"messages": None, "request": request, "usage": {"prompt_tokens": 0}}
        for call in super().calls(unwrapped, line, place):
            call.fields |= usage_fields(usage) | counts | labels
            self._check_prompt(call, place)
            yield call

    def _check_prompt(self, call: Call, place: str) -> None:
        texts = [message.text for message in call.prompt.messages] if isinstance(call.prompt, Chat) else []
        if _REDACTED in texts:
            self.report.warn(
                "prompts-redacted", "LiteLLM redacted prompts. To log them, switch turn_off_message_logging off."
            )
            call.prompt = call.reply = None
        elif any(map(_CUT.search, texts)) and not self.options.lengths_only:
            raise incomplete_prompts(place, "LiteLLM cut a long message short", _REMEDY, has_counts=True)


def _seconds_until(record: Record, moment: str) -> float | None:
    try:
        return round(_seconds(record.get(moment)) - _seconds(record["startTime"]), 4)
    except (TypeError, ValueError):
        return None


def _seconds(time: Any) -> float:
    if isinstance(time, str) and ":" in time:
        return iso_time_s(time)
    if isinstance(time, datetime):
        return time.timestamp()
    return float(time) * SECONDS_PER_UNIT[epoch_unit(float(time)) or "s"]

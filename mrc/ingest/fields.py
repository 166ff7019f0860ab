"""The names that logs give to each field. Case, spaces and punctuation never matter."""

import re
from functools import lru_cache

_UNIT_WORDS = {
    "s": "s sec secs seconds",
    "ms": "ms millis milliseconds",
    "us": "us micros microseconds",
    "ns": "ns nanos nanoseconds",
}
_TIME_WORDS = "arrival_time arrived_at start_time timestamp time ts t op_time clock_time arrival datetime created_at"
#: Names of time columns that state their own unit, such as `timestamp_ms`.
TIME_UNITS = {
    f"{word}{suffix}": unit
    for word in _TIME_WORDS.replace("_", "").split()
    for unit, suffixes in _UNIT_WORDS.items()
    for suffix in suffixes.split()
    if word not in ("t", "ts")
}

# Earlier names win.
_SPELLINGS = {
    "time": f"{' '.join(TIME_UNITS)} {_TIME_WORDS} timestamp_utc time_utc request_time created date logged_at",
    "input_tokens": "input_tokens input_length prompt_tokens context_tokens request_tokens input_len prompt_len "
    "num_prefill_tokens seq_len isl",
    "output_tokens": "output_tokens output_length completion_tokens generated_tokens response_tokens output_len "
    "num_decode_tokens osl",
    "cached_tokens": "cached_tokens num_cached_tokens",
    "ttft_s": "ttft_s",
    "ttft_ms": "ttft_ms",
    "tpot_s": "tpot_s",
    "tpot_ms": "tpot_ms",
    "e2e_s": "e2e_s e2e_latency_s e2e_latency latency_s",
    "e2e_ms": "e2e_ms e2e_latency_ms latency_ms total_time_ms",
    "think_s": "think_s think_time_s",
    "think_ms": "think_ms think_time_ms",
    "hashes": "hash_ids block_hashes chunk_hashes input_sequence_hashes hashes",
    "block_size": "block_size trace_block_size chunk_size",
    "tokens": "prompt_token_ids input_token_ids input_ids token_ids tokens",
    "prompt": "prompt prompt_text text",
    "system": "system_prompt system_message system",
    "messages": "messages",
    "reply_tokens": "output_token_ids output_ids completion_token_ids",
    "reply": "response completion output reply output_text",
    "conversation": "conversation conversation_id session_id session chat_id thread_id",
    "tenant": "tenant tenant_id team_id org_id customer_id user_id user",
    "model": "model model_name model_id",
    "version": "model_version model_revision revision version",
    "quantization": "kv_cache_dtype quantization quantisation dtype",
    "sharding": "sharding tensor_parallel_size tp_size tp",
    "adapter": "adapter adapter_id adapter_name lora lora_id lora_name lora_path",
    "salt": "cache_salt salt extra_key",
    "class": "class",
    "node": "node node_id worker worker_id instance pod",
    "status": "status",
    "priority": "priority",
    "cacheable": "cacheable",
    "key": "key obj_id object_id cache_key lbn",
    "size": "size_bytes obj_size object_size size bytes value_size",
    "key_size": "key_size",
    "operation": "op operation",
    "repeats": "op_count",
    "step": "step",
    "cost": "cost",
    "layer": "layer",
    "head": "head",
    "position": "position",
    "score": "score",
    "phase": "phase",
}


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """`name` as it is compared: 'Input Tokens' and 'input_tokens' are the same."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


ALIASES = {field: tuple(map(plain, spellings.split())) for field, spellings in _SPELLINGS.items()}
#: Under these names a field wins over its other names in the same record.
FOREMOST_NAMES = {field: spellings.split()[0] for field, spellings in _SPELLINGS.items()}
_FIELDS = {alias: field for field, aliases in ALIASES.items() for alias in (plain(field), *aliases)}

#: Requests that differ in any of these can share no block.
KEY_SPACE_FIELDS = ("model", "version", "quantization", "sharding", "adapter", "salt")


def field_named(name: str) -> str | None:
    return _FIELDS.get(plain(name))

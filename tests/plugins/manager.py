"""A stand-in for vLLM's offloading manager, which calls a policy's hooks in the same order."""

from dataclasses import dataclass, field
from itertools import takewhile


@dataclass
class Chunk:
    ref_cnt: int = -1
    retained: bool = False


@dataclass
class Context:
    req_id: str
    _offload_key_positions: dict = field(default_factory=dict)
    num_prompt_tokens: int | None = None
    num_tokens: int | None = None
    kv_transfer_params: object = None

    def get_offload_key_position(self, key):
        return self._offload_key_positions.get(key)


class Manager:
    def __init__(self, policy):
        self.policy, self.chunks, self.evicted = policy, {}, []

    def offer(self, keys, context):
        """Returns the chunks that are now being written."""
        self.policy.on_request_access(keys, context)
        missing = [key for key in keys if self.policy.get(key) is None]
        if not self.evict(len(self.chunks) + len(missing) - self.policy.cache_capacity, set(keys)):
            return []
        for key in missing:
            self.chunks[key] = Chunk()
            self.policy.insert(key, self.chunks[key], context)
        return [self.chunks[key] for key in missing]

    def evict(self, count, protected):
        evicted = self.policy.evict(count, protected) if count > 0 else []
        for key, _ in evicted or []:
            del self.chunks[key]
            self.evicted.append(key)
        return evicted is not None

    def serve(self, keys, context, prompt_blocks=None):
        """A whole request. Returns how many leading blocks hit."""
        hits = len(list(takewhile(self.policy.get, keys[:prompt_blocks])))
        if hits:
            self.policy.on_request_access(keys[:hits], context)
        for chunk in self.offer(keys[hits:], context) if keys[hits:] else []:
            chunk.ref_cnt = 0
        self.policy.on_request_finished([keys] if keys else [], set(keys[hits:]), set(keys[:hits]), context)
        return hits


def request(name, numbers, block_tokens=256, **facts):
    """The keys and the context of a request for the blocks with these numbers."""
    keys = [str(number).encode() for number in numbers]
    counts = dict.fromkeys(("num_prompt_tokens", "num_tokens"), len(keys) * block_tokens)
    positions = {key: (depth + 1) * block_tokens for depth, key in enumerate(keys)}
    return keys, Context(str(name), positions, **counts | facts)

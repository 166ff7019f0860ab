"""Traces in the formats that other tools replay."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.trace.entries import Entries
from mrc.trace.transform import with_paths
from mrc.trace.types import Array, ObjectTrace, PrefixTrace, Trace, dense_ids

if TYPE_CHECKING:
    from mrc.trace.blocks import BlockSteps

#: `next` is the number, from 1, of the key's next access, or -1.
ORACLE_GENERAL = np.dtype([("time_s", "<u4"), ("key", "<u8"), ("size_bytes", "<u4"), ("next", "<i8")])
_KEYS_AT_ONCE = 1 << 20


def mooncake_lines(trace: Trace, block_tokens: int) -> Iterator[bytes]:
    """Mooncake JSONL: milliseconds from the first request, and chained ids that include the partial block."""
    if not isinstance(trace, PrefixTrace):
        raise MrcError(
            f"{trace.origin}: Mooncake JSONL holds LLM requests, and this trace has keys. Use oracleGeneral."
        )
    time_s = trace.numbers("time_s", np.float64)
    times_ms = np.round((time_s - time_s[0]) * 1000).astype(np.int64).tolist()
    input_tokens, output_tokens = (trace.numbers(name, np.int64).tolist() for name in ("input_tokens", "output_tokens"))
    blocks = _prompt_blocks(trace, block_tokens, partial_block=True)
    for first, keys, offsets in _block_keys(blocks):
        records = (
            {
                "timestamp": times_ms[row],
                "input_length": input_tokens[row],
                "output_length": output_tokens[row],
                "hash_ids": ids.tolist(),
            }
            for row, ids in enumerate(np.split(keys, offsets[1:-1]), first)
        )
        yield msgspec.json.Encoder().encode_lines(records)


def oracle_general_records(trace: Trace, block_tokens: int) -> Iterator[bytes]:
    """A request becomes one access per full block of its prompt, last block first, whose size is in tokens."""
    from mrc.trace.accesses import ObjectSteps

    time_s = trace.numbers("time_s", np.float64)
    time_s = (time_s if 0 <= time_s[0] <= time_s[-1] < 2**32 else time_s - time_s[0]).astype(np.uint32)
    if isinstance(trace, ObjectTrace):
        dense, distinct = dense_ids(trace.table["key"])
        keys = trace.table["key"].to_numpy() if pa.types.is_integer(distinct.type) else dense
        key_count, sizes = len(distinct), trace.numbers("size_bytes", np.int64, missing=1)
        if sizes.max() >= 2**32:
            raise MrcError(f"{trace.origin}: oracleGeneral holds sizes under 4 GiB, and this trace has a larger one.")
    else:
        blocks = _prompt_blocks(trace, block_tokens, partial_block=False)
        if not 0 < (count := blocks.stored_blocks.sum()) < 2**31:
            raise MrcError(f"{trace.origin}: the prompts have {count:,} full blocks, and an export takes 1 to 2**31.")
        keys = dense = np.concatenate(
            [_each_reversed(keys, offsets).astype(np.int32) for _, keys, offsets in _block_keys(blocks)]
        )
        key_count, sizes = blocks.key_count, np.broadcast_to(block_tokens, len(keys))
        time_s = np.repeat(time_s, blocks.stored_blocks)
    following = ObjectSteps(dense.view(np.uint32), key_count).following
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        part = slice(start, start + _KEYS_AT_ONCE)
        records = np.empty(len(keys[part]), ORACLE_GENERAL)
        records["time_s"], records["key"], records["size_bytes"] = time_s[part], keys[part], sizes[part]
        records["next"] = np.where(following[part] < 0, -1, following[part] + 1)
        yield records.tobytes()


def _prompt_blocks(trace: PrefixTrace, block_tokens: int, *, partial_block: bool) -> "BlockSteps":
    from mrc.trace.blocks import cut_into_blocks

    prompts = with_paths(trace, Entries.of(trace).head(trace.numbers("input_tokens", np.int64)))
    return cut_into_blocks(prompts, block_tokens, partial_block=partial_block)


def _block_keys(blocks: "BlockSteps") -> Iterator[tuple[int, Array, Array]]:
    """(first request, keys, each request's offset in them), for a few requests at a time."""
    before = np.append(0, np.cumsum(blocks.stored_blocks))
    first = 0
    while first < len(blocks):
        stop = max(first + 1, int(np.searchsorted(before, before[first] + _KEYS_AT_ONCE, side="right")) - 1)
        spans = slice(blocks.span_offsets[first], blocks.span_offsets[stop])
        lengths = blocks.span_blocks[spans]
        shifts = blocks.chain_offsets[blocks.span_chains[spans]] - (np.cumsum(lengths) - lengths)
        yield first, np.repeat(shifts, lengths) + np.arange(lengths.sum()), before[first : stop + 1] - before[first]
        first = stop


def _each_reversed(keys: Array, offsets: Array) -> Array:
    return np.asarray(keys[np.repeat(offsets[:-1] + offsets[1:] - 1, np.diff(offsets)) - np.arange(len(keys))])

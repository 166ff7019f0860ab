"""Writing a trace in the format that a file's name asks for: mrc's own, or one that other tools replay."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import pyarrow as pa

from mrc.errors import MrcError, unknown_name
from mrc.files import atomic_output
from mrc.trace.entries import Entries
from mrc.trace.transform import with_paths
from mrc.trace.types import Array, ObjectTrace, PrefixTrace, Trace, dense_ids

if TYPE_CHECKING:
    from mrc.trace.blocks import BlockSteps

#: `next` is the number, from 1, of the key's next access, or -1.
ORACLE_GENERAL = np.dtype([("time_s", "<u4"), ("key", "<u8"), ("size_bytes", "<u4"), ("next", "<i8")])
_KEYS_AT_ONCE = 1 << 20
# What each output format is called, and the part of a file name that stands for it.
_OUTPUTS = {"parquet": ".parquet", "mooncake": ".jsonl", "oracleGeneral": ".oraclegeneral"}
_CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
# Names that would promise another kind of file than the one written.
_UNWRITTEN_CODECS, _TEXT_SUFFIXES = (".xz", ".zip"), (".csv", ".tsv", ".json", ".txt")
_MOONCAKE_BLOCK_TOKENS = 512


def output_format(to: str | None, output: Path, export_block_size: int | None) -> str:
    by_name = (name for name, mark in _OUTPUTS.items() if mark in map(str.lower, output.suffixes))
    wanted = to or next(by_name, "parquet")
    if (found := next((name for name in _OUTPUTS if name.lower() == wanted.lower()), None)) is None:
        raise unknown_name("output format", wanted, _OUTPUTS)
    suffix = output.suffix.lower()
    if suffix in _UNWRITTEN_CODECS or (suffix in _CODECS and found == "parquet"):
        raise MrcError(f"{output}: Parquet is compressed already, and an export can end in {', '.join(_CODECS)}.")
    if to is None and found == "parquet" and suffix in _TEXT_SUFFIXES:
        raise MrcError(f"{output}: a trace is Parquet, so name it .parquet. To export it, use .jsonl or --to.")
    if export_block_size is not None and found == "parquet":
        raise MrcError("--export-block-size goes with --to mooncake or --to oracleGeneral.")
    return found


def export(trace: Trace, to: str, block_tokens: int | None, output: Path, inputs: list[Path]) -> None:
    hashed_at = trace.hash_block_tokens if isinstance(trace, PrefixTrace) else None
    write = _mooncake_lines if to == "mooncake" else _oracle_general_records
    with (
        atomic_output(output, inputs) as scratch,
        pa.output_stream(scratch, _CODECS.get(output.suffix.lower())) as stream,
    ):
        for data in write(trace, block_tokens or hashed_at or _MOONCAKE_BLOCK_TOKENS):
            stream.write(data)


def _mooncake_lines(trace: Trace, block_tokens: int) -> Iterator[bytes]:
    """Mooncake JSONL: milliseconds from the first request, and chained ids that include the partial block."""
    if not isinstance(trace, PrefixTrace):
        raise MrcError(
            f"{trace.origin}: Mooncake JSONL holds LLM requests, and this trace has keys. Use oracleGeneral."
        )
    time_s = trace.numbers("time_s", np.float64)
    times_ms = np.round((time_s - time_s[0]) * 1000).astype(np.int64).tolist()
    lengths = (trace.numbers(name, np.int64).tolist() for name in ("input_tokens", "output_tokens"))
    rows = zip(times_ms, *lengths, strict=True)
    for keys, offsets in _block_keys(_prompt_blocks(trace, block_tokens, partial_block=True)):
        yield msgspec.json.Encoder().encode_lines(
            {"timestamp": time_ms, "input_length": prompt, "output_length": reply, "hash_ids": ids.tolist()}
            for ids, (time_ms, prompt, reply) in zip(np.split(keys, offsets[1:-1]), rows, strict=False)
        )


def _oracle_general_records(trace: Trace, block_tokens: int) -> Iterator[bytes]:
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
        keys = dense = np.concatenate([_each_reversed(*part).astype(np.int32) for part in _block_keys(blocks)])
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


def _block_keys(blocks: "BlockSteps") -> Iterator[tuple[Array, Array]]:
    """(keys, each request's offset in them), for a few requests at a time."""
    before = np.append(0, np.cumsum(blocks.stored_blocks))
    first = 0
    while first < len(blocks):
        stop = max(first + 1, int(np.searchsorted(before, before[first] + _KEYS_AT_ONCE, side="right")) - 1)
        spans = slice(blocks.span_offsets[first], blocks.span_offsets[stop])
        lengths = blocks.span_blocks[spans]
        shifts = blocks.chain_offsets[blocks.span_chains[spans]] - (np.cumsum(lengths) - lengths)
        yield np.repeat(shifts, lengths) + np.arange(lengths.sum()), before[first : stop + 1] - before[first]
        first = stop


def _each_reversed(keys: Array, offsets: Array) -> Array:
    return np.asarray(keys[np.repeat(offsets[:-1] + offsets[1:] - 1, np.diff(offsets)) - np.arange(len(keys))])

"""`mrc convert`: any supported logs as one trace file."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mrc.api.commands import command
from mrc.catalog import Catalog, Model
from mrc.errors import MrcError, unknown_name
from mrc.files import atomic_output, check_output
from mrc.ingest import ReadOptions, input_paths, load
from mrc.ingest.loading import reshape
from mrc.ingest.paths import as_inputs
from mrc.options.commands import ConvertOptions
from mrc.trace import PrefixTrace, Trace, export, transform, write_trace
from mrc.trace.types import Array
from mrc.units import parse_duration_s, split_quantity

# What each output format is called, and the part of a file name that stands for it.
_OUTPUTS = {"parquet": ".parquet", "mooncake": ".jsonl", "oracleGeneral": ".oraclegeneral"}
_CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
# Names that would promise another kind of file than the one written.
_UNWRITTEN_CODECS, _TEXT_SUFFIXES = (".xz", ".zip"), (".csv", ".tsv", ".json", ".txt")
_MOONCAKE_BLOCK_TOKENS = 512
_LINEAGE_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class Conversion:
    trace: Trace
    output: Path

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.trace.provenance.warnings

    def to_dict(self) -> dict[str, Any]:
        trace = self.trace
        time_s = trace.numbers("time_s", np.float64)
        facts = {
            "kind": trace.kind,
            "format": trace.provenance.format,
            "estimated": trace.provenance.estimated,
            "requests": len(trace),
            "duration_s": float(time_s[-1] - time_s[0]) if trace.has("time_s") else None,
        }
        if isinstance(trace, PrefixTrace):
            for name in ("input_tokens", "output_tokens", "cached_tokens"):
                facts[name] = int(trace.numbers(name, np.int64).sum()) if trace.has(name) else None
            facts["hash_block_tokens"] = trace.hash_block_tokens
        return {"output": str(self.output), "trace": facts, "warnings": list(self.warnings)}


@command(ConvertOptions)
def convert(options: ConvertOptions) -> Conversion:
    """Read logs as one trace, transform it and write it.

    The transforms run in this order: tenant, model, sample, scale, concurrency, isolate, start and end.
    """
    reading = options.part(ReadOptions).changed(source_block_size=options.source_block_size or options.block_size)
    inputs, model, routed_model = as_inputs(options.inputs), options.model, _routed_model(options.model)
    paths = input_paths(inputs)
    destination = check_output(options.output, paths)
    to = _output_format(options.to, destination, options.export_block_size)
    edges = _edge(options.start, "--start", -math.inf), _edge(options.end, "--end", math.inf)

    trace = load(inputs, reading.changed(concurrency=None, isolate=None, public_prefix=None, routed_model=routed_model))
    if routed_model and trace.has("step_tokens"):
        model = ()
    for column, wanted in (("tenant", options.tenant), ("model", model)):
        if wanted:
            trace = transform.keep_labels(trace, column, list(wanted))
    for factor in filter(None, (options.sample, options.scale)):
        if not isinstance(trace, PrefixTrace):
            raise MrcError(f"{trace.origin}: --sample and --scale work on conversations, and this trace has keys.")
        trace = transform.scale(trace, _conversations(trace), factor, options.seed)
    trace = reshape(trace, reading)
    if options.start is not None or options.end is not None:
        if not trace.has("time_s"):
            raise MrcError(f"{trace.origin}: --start and --end need times, and this trace has none.")
        first_s = trace.table["time_s"][0].as_py()
        trace = transform.keep_window(trace, *(edge_s + first_s * is_relative for edge_s, is_relative in edges))

    if to == "parquet":
        write_trace(trace, destination, paths)
    else:
        _export(trace, to, options.export_block_size, destination, paths)
    return Conversion(trace, destination)


def _routed_model(names: tuple[str, ...]) -> Model | None:
    """For expert routing, --model says whose it is. For other logs it is a filter, and may be any name."""
    if len(names) != 1:
        return None
    try:
        return Catalog().model(names[0])
    except MrcError:
        return None


def _output_format(to: str | None, output: Path, export_block_size: int | None) -> str:
    by_name = (name for name, mark in _OUTPUTS.items() if mark in map(str.lower, output.suffixes))
    wanted = to or next(by_name, "parquet")
    found = next((name for name in _OUTPUTS if name.lower() == wanted.lower()), None)
    if found is None:
        raise unknown_name("output format", wanted, _OUTPUTS)
    suffix = output.suffix.lower()
    if suffix in _UNWRITTEN_CODECS or (suffix in _CODECS and found == "parquet"):
        raise MrcError(f"{output}: Parquet is compressed already, and an export can end in {', '.join(_CODECS)}.")
    if to is None and found == "parquet" and suffix in _TEXT_SUFFIXES:
        raise MrcError(f"{output}: a trace is Parquet, so name it .parquet. To export it, use .jsonl or --to.")
    if export_block_size is not None and found == "parquet":
        raise MrcError("--export-block-size goes with --to mooncake or --to oracleGeneral.")
    return found


def _export(trace: Trace, to: str, block_tokens: int | None, output: Path, inputs: list[Path]) -> None:
    hashed_at = trace.hash_block_tokens if isinstance(trace, PrefixTrace) else None
    write = export.mooncake_lines if to == "mooncake" else export.oracle_general_records
    with (
        atomic_output(output, inputs) as scratch,
        pa.output_stream(scratch, _CODECS.get(output.suffix.lower())) as stream,
    ):
        for data in write(trace, block_tokens or hashed_at or _MOONCAKE_BLOCK_TOKENS):
            stream.write(data)


def _edge(edge: str | float | None, flag: str, default_s: float) -> tuple[float, bool]:
    """(seconds, whether they count from the first request)."""
    if edge is None:
        return default_s, False
    if split_quantity(edge):
        return parse_duration_s(edge, flag, allow_zero=True), True
    try:
        moment = datetime.fromisoformat(str(edge))
    except ValueError:
        raise MrcError(
            f"{flag} {edge!r} is neither a duration, such as 10m, nor a time, such as 2026-03-04T10:00."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), False


def _conversations(trace: PrefixTrace) -> Array:
    """Each request's conversation, numbered from 0: as logged, or else as the prompts show."""
    from mrc.curves.lineage import trace_lineage
    from mrc.curves.runs import find_runs
    from mrc.trace.blocks import cut_into_blocks

    logged = np.full(len(trace), -1, np.int32)
    if trace.has("conversation"):
        is_logged = trace.table["conversation"].is_valid().to_numpy()
        logged[is_logged] = np.unique(trace.numbers("conversation", np.int64)[is_logged], return_inverse=True)[1]
    blocks = cut_into_blocks(trace, trace.hash_block_tokens or _LINEAGE_BLOCK_TOKENS)
    return trace_lineage(find_runs(blocks), blocks.stored_blocks, logged).conversations.astype(np.int64)

"""`mrc convert`: any supported logs as one trace file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mrc.errors import MrcError
from mrc.files import PathLike, check_output
from mrc.ingest import ReadOptions, input_paths, load
from mrc.ingest.paths import as_inputs
from mrc.trace import PrefixTrace, Trace, write_trace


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


def convert(inputs: Any, output: PathLike, *, block_size: int | None = None, **read_options: Any) -> Conversion:
    """Read `inputs` as one trace and write it to `output`. `read_options` are those of `mrc.ingest.ReadOptions`."""
    if block_size is not None:
        if read_options.get("source_block_size") not in (None, block_size):
            raise MrcError("--block-size and --source-block-size name the same thing here, and they differ.")
        read_options["source_block_size"] = block_size
    inputs = as_inputs(inputs)
    paths = input_paths(inputs)
    destination = check_output(output, paths)
    trace = load(inputs, ReadOptions(**read_options))
    write_trace(trace, destination, paths)
    return Conversion(trace, destination)

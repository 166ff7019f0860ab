"""Whether an analysis runs in memory, from a stream or on a sample."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mrc import memory
from mrc.analysis.comparison import with_baselines
from mrc.analysis.costs import Hardware
from mrc.catalog import Catalog
from mrc.curves.sampling import Sample
from mrc.errors import MrcError
from mrc.ingest import ReadOptions, input_paths, load
from mrc.ingest.footprint import in_memory_bytes, require_room_to_load, trace_files
from mrc.options.analysis import AnalysisOptions
from mrc.options.counting import ForwardPassOptions
from mrc.options.serving import RoutingOptions
from mrc.policies.spec import PolicySpec
from mrc.replay.scoring import Rules
from mrc.trace.pieces import NotStreamableError, Pieces, UnsortedError

#: A trace that would take more than this in memory is streamed, if it can be.
STREAM_ABOVE_BYTES = 2 << 30
_LEFT_OUT = [
    "reuse times",
    "TTL tables",
    "working sets by window and context",
    "the engine's reported hits",
    "the report's sliders",
]
_LEFT_OUT_OF_A_SAMPLE = [*_LEFT_OUT, "windows", "groups", "percentiles of missed tokens"]
IN_MEMORY: dict[str, Any] = {"name": "in-memory", "sample_rate": None, "left_out": []}


@dataclass(frozen=True)
class Route:
    inputs: list[Any]
    options: AnalysisOptions
    choices: list[PolicySpec]
    hardware: Hardware
    catalog: Catalog
    progress: Callable[[int, int], None] | None

    def analyze(self) -> dict[str, Any] | None:
        """The result's document. None if the trace is to be analyzed in memory, where it then fits."""
        stream, sample = self.options.stream, self.options.sample
        files = trace_files(self.inputs)
        is_one_file = len(files) == len(self.inputs) == 1 and len(input_paths(self.inputs)) == 1
        pieces = files[0] if is_one_file and not self.options.part(ReadOptions).changed_flags() else None
        if sample is not None:
            return self._sampled(files, pieces if stream is not False else None, Sample(sample, self.options.seed))
        needed_bytes = sum(map(in_memory_bytes, files))
        if stream or (stream is None and (needed_bytes > STREAM_ABOVE_BYTES or not memory.fits(needed_bytes))):
            try:
                return self._streamed(pieces)
            except NotStreamableError as error:
                if stream:
                    raise
                can_sample = pieces is not None and not self._obstacle(pieces) and not isinstance(error, UnsortedError)
                by_sample = f" {memory.sample_that_fits(needed_bytes)} estimates any policy." if can_sample else ""
                require_room_to_load(files, f"{error}{by_sample}")
                return None
        require_room_to_load(files, "Leave out --no-stream.")
        return None

    def _streamed(self, pieces: Pieces | None) -> dict[str, Any]:
        if pieces is None:
            raise NotStreamableError(
                "Only one Parquet trace, without options that read or reshape it, can be streamed. Make one with "
                "`mrc convert`."
            )
        if obstacle := self._obstacle(pieces):
            raise NotStreamableError(f"A trace cannot be streamed {obstacle}.")
        if not all(choice.is_plain_lru for choice in self.choices):
            raise NotStreamableError("Only LRU can be streamed: --policy lru is exact, and takes little memory.")
        document = self._run(pieces, None)
        document["warnings"].append(
            f"The trace was streamed. Its counts are exact, but these are left out: {', '.join(_LEFT_OUT)}. "
            "--no-stream gives them, if the trace fits in memory."
        )
        return document

    def _sampled(self, files: list[Pieces], pieces: Pieces | None, sample: Sample) -> dict[str, Any]:
        advice = "--sample streams only one Parquet trace, without --no-stream or options that read or reshape it."
        document = None
        if pieces is not None:
            try:
                document = self._run(pieces, sample)
            except UnsortedError as error:
                advice = str(error)
        if document is None:
            require_room_to_load(files, advice)
            document = self._run(Pieces.of_trace(load(self.inputs, self.options.part(ReadOptions))), sample)
        errors = [row.get("hit_ratio_error") for row in document["curves"]]
        off = "The sample is too small to say how far they are off"
        if None not in errors:
            off = f"Their estimated error is up to {100 * max(errors):.2g} points of hit ratio"
        document["warnings"].append(
            f"Hits, bytes and dollars are estimated from a sample of {100 * sample.rate:g}%. {off}. These are left "
            f"out: {', '.join(_LEFT_OUT_OF_A_SAMPLE)}."
        )
        return document

    def _run(self, pieces: Pieces, sample: Sample | None) -> dict[str, Any]:
        from mrc.analysis.large import document, method, object_sample, object_stream, prefix_sample, prefix_stream
        from mrc.analysis.large.timeline import Timeline

        if sample and (obstacle := self._obstacle(pieces)):
            raise MrcError(f"a trace cannot be sampled {obstacle}.")
        is_prefix = pieces.kind == "prefix"
        # One pass is for the times. The others are those of the method.
        passes = 3 if sample is None else 4 if is_prefix else 2
        timeline = Timeline(pieces, self.options.part(Rules), self._row_counter(passes * pieces.row_count))
        hardware = self.hardware if is_prefix else self.hardware.for_objects(self.catalog, self.options.backing)
        job = method.Job(
            timeline,
            hardware,
            with_baselines(self.choices),
            self.options.seed,
            self.options.threads,
            self.options.debug,
        )
        chosen: method.Method
        if sample is None:
            chosen = prefix_stream.PrefixStream(job) if is_prefix else object_stream.ObjectStream(job)
        else:
            chosen = prefix_sample.PrefixSample(job, sample) if is_prefix else object_sample.ObjectSample(job, sample)
        sizes = list(self.options.sizes)
        capacities = chosen.scale.resolve_all(sizes) if sizes else chosen.default_sizes()
        found = chosen.measure(capacities)
        described: dict[str, Any] = {"name": "streamed", "sample_rate": None, "left_out": list(_LEFT_OUT)}
        if sample is not None:
            described = {"name": "sampled", "sample_rate": sample.rate, "left_out": list(_LEFT_OUT_OF_A_SAMPLE)}
        return document.describe(job, self.choices, capacities, found) | {"method": described | found.details}

    def _obstacle(self, pieces: Pieces) -> str | None:
        groups = RoutingOptions, ForwardPassOptions
        if flags := [flag for group in groups for flag in self.options.part(group).changed_flags()]:
            return f"with {' or '.join(flags)}"
        if pieces.kind == "object" and "layer" in pieces.columns:
            return "if it has a layer column: experts and decode-time KV are priced by whole passes of a model"
        return None

    def _row_counter(self, total_rows: int) -> Callable[[int], None]:
        done_rows = 0

        def count(rows: int) -> None:
            nonlocal done_rows
            done_rows += rows
            if self.progress:
                self.progress(min(done_rows, total_rows), total_rows)

        return count

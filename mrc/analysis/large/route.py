"""Whether an analysis runs in memory, from a stream or on a sample."""

from collections.abc import Callable
from typing import Any

from mrc import memory
from mrc.analysis.result import AnalysisResult, make_result
from mrc.analysis.setup import AnalysisSetup
from mrc.catalog.cache_groups import needs_checkpoints
from mrc.curves.sampling import Sample
from mrc.errors import MrcError
from mrc.ingest import ReadOptions, input_paths
from mrc.ingest.footprint import in_memory_bytes, require_room_to_load, trace_files
from mrc.ingest.paths import with_labels
from mrc.options.analysis import AnalysisOptions
from mrc.options.counting import ForwardPassOptions
from mrc.options.serving import RoutingOptions
from mrc.progress import counting
from mrc.results import Row
from mrc.trace.pieces import NotStreamableError, Pieces, UnsortedError
from mrc.warnings import ResultWarning

Progress = Callable[[int, int], None] | None
#: A trace that would take more than this in memory is streamed, if it can be.
STREAM_ABOVE_BYTES = 2 << 30
_LEFT_OUT = (
    "reuse times",
    "TTL tables",
    "working sets by window and context",
    "the engine's reported hits",
    "the report's sliders",
)
_LEFT_OUT_OF_A_SAMPLE = (*_LEFT_OUT, "windows", "groups", "percentiles of missed tokens")
_STREAMED = ResultWarning(
    "streamed",
    f"The trace was streamed. Its counts are exact, but these are left out: {', '.join(_LEFT_OUT)}. "
    "--no-stream gives them, if the trace fits in memory.",
)


def analyze_past_memory(inputs: list[Any], setup: AnalysisSetup, progress: Progress) -> AnalysisResult | None:
    """None if the trace is to be analyzed in memory, where it then fits."""
    options, files = setup.options, trace_files(inputs)
    is_one_file = len(files) == len(inputs) == 1 and len(input_paths(inputs)) == 1 and not with_labels(inputs)[0].label
    pieces = files[0] if is_one_file and not options.part(ReadOptions).changed_flags() else None
    if options.sample is not None:
        sample = Sample(options.sample, options.seed)
        advice = (
            "--sample streams only one Parquet trace, without a label, --no-stream or options that read or reshape it."
        )
        if pieces is not None and options.stream is not False:
            try:
                return _run(pieces, sample, setup, progress)
            except UnsortedError as error:
                advice = str(error)
        require_room_to_load(files, advice)
        return _run(Pieces.of_trace(setup.load(inputs)), sample, setup, progress)
    needed_bytes, advice = sum(map(in_memory_bytes, files)), "Leave out --no-stream."
    is_large = needed_bytes > STREAM_ABOVE_BYTES or not memory.fits(needed_bytes)
    if options.stream or (options.stream is None and is_large):
        try:
            return _run(_streamable(pieces, setup), None, setup, progress)
        except NotStreamableError as error:
            if options.stream:
                raise
            advice = str(error)
            if pieces is not None and not _obstacle(pieces, options) and not isinstance(error, UnsortedError):
                advice += f" {memory.sample_that_fits(needed_bytes)} estimates any policy."
    require_room_to_load(files, advice)
    return None


def _streamable(pieces: Pieces | None, setup: AnalysisSetup) -> Pieces:
    if pieces is None:
        raise NotStreamableError(
            "Only one Parquet trace, without a label or options that read or reshape it, can be streamed. Make one "
            "with `mrc convert`."
        )
    if obstacle := _obstacle(pieces, setup.options):
        raise NotStreamableError(f"A trace cannot be streamed {obstacle}.")
    if pieces.kind == "prefix" and needs_checkpoints(setup.hardware.cache_groups) and setup.rules.hit_rule == "leading":
        raise NotStreamableError("A model that needs checkpoints cannot be streamed, only sampled or run in memory.")
    if not all(policy.is_plain_lru for policy in setup.policies):
        raise NotStreamableError("Only LRU can be streamed: --policy lru is exact, and takes little memory.")
    return pieces


def _obstacle(pieces: Pieces, options: AnalysisOptions) -> str | None:
    if flags := [*options.part(RoutingOptions).changed_flags(), *options.part(ForwardPassOptions).changed_flags()]:
        return f"with {' or '.join(flags)}"
    if pieces.kind == "object" and "layer" in pieces.columns:
        return "if it has a layer column: experts and decode-time KV are priced by whole passes of a model"
    return None


def _run(pieces: Pieces, sample: Sample | None, setup: AnalysisSetup, progress: Progress) -> AnalysisResult:
    from mrc.analysis.large import object_sample, object_stream, prefix_sample, prefix_stream
    from mrc.analysis.large.method import Job, Method
    from mrc.analysis.large.timeline import Timeline

    options, is_prefix = setup.options, pieces.kind == "prefix"
    if sample and (obstacle := _obstacle(pieces, options)):
        raise MrcError(f"a trace cannot be sampled {obstacle}.")
    # One pass is for the times. The others are those of the method.
    passes = 3 if sample is None else 4 if is_prefix else 2
    with counting("Reading rows", passes * pieces.row_count, progress) as advance:
        timeline = Timeline(pieces, setup.rules, advance, setup.hardware.cache_groups, setup.hardware.node.engine)
        job = Job(timeline, setup.hardware_for(pieces.kind), setup.with_baselines, options)
        method: Method
        if sample is None:
            method = prefix_stream.PrefixStream(job) if is_prefix else object_stream.ObjectStream(job)
        else:
            method = prefix_sample.PrefixSample(job, sample) if is_prefix else object_sample.ObjectSample(job, sample)
        capacities = method.scale.resolve_all(list(options.sizes)) if options.sizes else method.default_sizes()
        found = method.measure(capacities)
    found.trace = timeline.describe_trace(method.scale) | found.trace
    found.rules, found.trace_warnings = timeline.describe_rules(), timeline.warnings
    if sample is None:
        found.method |= {"name": "streamed", "sample_rate": None, "left_out": list(_LEFT_OUT)}
    else:
        found.method |= {"name": "sampled", "sample_rate": sample.rate, "left_out": list(_LEFT_OUT_OF_A_SAMPLE)}
    result = make_result(setup, capacities, found)
    return result.changed(warnings=[*result.warnings, _sampled(sample, result["curves"]) if sample else _STREAMED])


def _sampled(sample: Sample, curves: list[Row]) -> ResultWarning:
    errors = [row["hit_ratio_error"] for row in curves]
    off = "The sample is too small to say how far they are off"
    if None not in errors:
        off = f"Their estimated error is up to {100 * max(errors):.2g} points of hit ratio"
    return ResultWarning(
        "sampled",
        f"Hits, bytes and dollars are estimated from a sample of {100 * sample.rate:g}%. {off}. These are left "
        f"out: {', '.join(_LEFT_OUT_OF_A_SAMPLE)}.",
    )

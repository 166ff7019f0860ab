"""The hits, the load and the cost that a log shows by its own counts."""

from dataclasses import replace

import numpy as np

from mrc.analysis.over_time import window_count
from mrc.diagnosis.result import ReportedWindow
from mrc.fleet.simulation import SimulationRun
from mrc.jit.arrays import Array
from mrc.pricing.bill import Bill, NodeTime
from mrc.pricing.node import Node
from mrc.pricing.step_time import GpuWork
from mrc.replay.scoring import scored_duration_s
from mrc.results import Row, ratio
from mrc.trace import Trace
from mrc.trace.columns import with_column
from mrc.warnings import ResultWarning

_PEAK_WINDOW_S, _NOTICED_SILENCE = 60, 0.05


def with_omitted_zeros(trace: Trace) -> tuple[Trace, list[ResultWarning]]:
    """Older vLLM and SGLang leave out a count of no cached tokens, so a fall to nothing would look like silence."""
    if trace.kind != "prefix":
        return trace, []
    logged = trace.numbers("cached_tokens", np.int64, -1)
    if logged.max() < 0 or not (missing := np.count_nonzero(logged < 0)):
        return trace, []
    if (logged == 0).any():
        silent = int((logged[::-1] >= 0).argmax())
        text = f"The last {silent:,} requests report no cached tokens, so a fall among them would not be seen."
        return trace, [ResultWarning("reports-stop", text)] * (silent >= _NOTICED_SILENCE * len(trace))
    text = f"No request reports 0 cached tokens, so the {missing:,} that report none are taken to have hit nothing."
    filled = replace(trace, table=with_column(trace.table, "cached_tokens", logged.clip(0)))
    return filled, [ResultWarning("omitted-zeros", text)]


def gpu_bill(node: Node, work: GpuWork, cached_tokens: Array) -> Bill:
    """The elastic GPU time of some requests at those hits."""
    time = NodeTime(work.prefill_s(cached_tokens), work.decode_s)
    return Bill(node, time, input_tokens=float(work.input_tokens.sum()), output_tokens=work.output_tokens)


def describe_observed(run: SimulationRun) -> Row | None:
    """What the log's own counts say, whatever its prompts do. The cost is the elastic GPU time at those hits."""
    workload, work = run.layout.workload, run.layout.work
    if work is None:
        return None
    inputs, duration_s = work.input_tokens, scored_duration_s(workload)
    logged = workload.trace.numbers("cached_tokens", np.int64, -1)[run.scored]
    hit_ratio = ratio(int(logged[logged >= 0].sum()), float(inputs[logged >= 0].sum()))
    cached = np.where(logged >= 0, np.minimum(logged, inputs), (hit_ratio or 0) * inputs)
    bill = replace(gpu_bill(run.layout.node, work, cached), ownership=run.layout.system.ownership)
    input_tokens, peak = float(inputs.sum()), None
    if workload.time_us is not None and (duration_s or 0) >= _PEAK_WINDOW_S:
        time_us = workload.time_us[run.scored]
        ends = np.searchsorted(time_us, time_us + _PEAK_WINDOW_S * 10**6)
        peak = int((ends - np.arange(len(time_us))).max()) / _PEAK_WINDOW_S
    return {
        "hit_ratio": hit_ratio,
        "requests_per_s": ratio(len(inputs), duration_s),
        "peak_requests_per_s": peak,
        "input_tokens_per_s": ratio(input_tokens, duration_s),
        "output_tokens_per_s": ratio(work.output_tokens, duration_s),
        "busy_nodes": ratio(bill.time.useful_s, duration_s),
        "usd": bill.usd,
        "usd_per_mtok": bill.usd_per_mtok,
    }


def reported_over_time(run: SimulationRun, seen_before: Array | None) -> list[ReportedWindow]:
    """Equal stretches of time, of the requests that reported their hits. `seen_before` is by scored request."""
    workload, work = run.layout.workload, run.layout.work
    logged = workload.trace.numbers("cached_tokens", np.int64, -1)[run.scored] if work else np.zeros(0)
    if work is None or workload.time_us is None or not len(rows := np.flatnonzero(logged >= 0)):
        return []
    time_s, inputs = workload.time_us[run.scored][rows] / 1e6, work.input_tokens[rows]
    edges_s = np.histogram_bin_edges(time_s, window_count(len(rows)))
    columns = inputs, np.minimum(logged[rows], inputs), 0 * inputs if seen_before is None else seen_before[rows]
    sums = (np.histogram(time_s, edges_s, weights=column.astype(float))[0].tolist() for column in columns)
    return [
        ReportedWindow(
            start_s=max(0.0, start_s),
            reported_hit_ratio=ratio(hits, total),
            ceiling_hit_ratio=None if seen_before is None else ratio(ceiling, total),
        )
        for start_s, total, hits, ceiling in zip(edges_s.tolist(), *sums, strict=False)
    ]

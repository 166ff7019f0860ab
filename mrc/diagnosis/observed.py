"""The load and the cost that a log shows by its own counts."""

import numpy as np

from mrc.fleet.simulation import SimulationRun
from mrc.replay.scoring import scored_duration_s
from mrc.results import Row, ratio

_PEAK_WINDOW_S = 60


def describe_observed(trial: SimulationRun) -> Row | None:
    """What the log's own counts say, whatever its prompts do. The cost is the elastic GPU time at those hits."""
    workload, work = trial.runner.workload, trial.layout.work
    if work is None:
        return None
    inputs, duration_s = work.input_tokens, scored_duration_s(workload)
    logged = workload.trace.numbers("cached_tokens", np.int64, -1)[trial.scored]
    hit_ratio = ratio(int(logged[logged >= 0].sum()), float(inputs[logged >= 0].sum()))
    cached = np.where(logged >= 0, np.minimum(logged, inputs), (hit_ratio or 0) * inputs)
    busy_s, peak = work.prefill_s(cached) + work.decode_s, None
    if workload.time_us is not None and (duration_s or 0) >= _PEAK_WINDOW_S:
        time_us = workload.time_us[trial.scored]
        peak = (
            int((np.searchsorted(time_us, time_us + _PEAK_WINDOW_S * 10**6) - np.arange(len(time_us))).max())
            / _PEAK_WINDOW_S
        )
    return {
        "hit_ratio": hit_ratio,
        "requests_per_s": ratio(len(inputs), duration_s),
        "peak_requests_per_s": peak,
        "input_tokens_per_s": ratio(float(inputs.sum()), duration_s),
        "output_tokens_per_s": ratio(work.output_tokens, duration_s),
        "busy_nodes": ratio(busy_s, duration_s),
        "usd": busy_s * trial.layout.node.usd_per_s,
        "usd_per_mtok": ratio(busy_s * trial.layout.node.usd_per_s, (float(inputs.sum()) + work.output_tokens) / 1e6),
    }

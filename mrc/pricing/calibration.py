"""Fit the timing model's efficiencies to measured iterations."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from mrc.catalog import Gpu, Model
from mrc.pricing.node import Node
from mrc.pricing.step_time import StepTime

#: The fitted keys of a GPU, and their bounds.
FITTED = {
    "compute_efficiency": (0.01, 1.0),
    "attention_efficiency": (0.01, 2.0),
    "memory_efficiency": (0.01, 1.0),
    "link_efficiency": (0.01, 1.0),
    "layer_overhead_s": (1e-7, 1e-1),
}
# Errors beyond a tenth count less than squared. A weak pull to the catalog settles what the data leaves open.
_OUTLIER_SCALE, _PULL = 0.1, 0.02


class Measurement(NamedTuple):
    model: Model
    gpus: int
    batch: int
    prompt_tokens: float
    output_tokens: float
    #: Either may be NaN.
    prefill_s: float
    decode_s: float
    #: Taken on a server with `batch` clients, where prefills come one by one between the decode iterations.
    is_served: bool


def predict(gpu: Gpu, rows: list[Measurement]) -> NDArray[np.float64]:
    """Each row's prefill and decode time."""
    shapes = {(row.model, row.gpus) for row in rows}
    timings = {(model, gpus): StepTime.modelled(Node(model, gpu, gpus)) for model, gpus in shapes}
    predicted = []
    for row in rows:
        timing = timings[row.model, row.gpus]
        decode_s = timing.decode_s(row.prompt_tokens + row.output_tokens / 2, row.batch)
        if row.is_served:
            prefill_s = timing.prefill_s(row.prompt_tokens)
            # Another client's prompt rides on an iteration that would have run anyway.
            others_s = (row.batch - 1) * max(0, prefill_s - timing.decode_s(0, 1)) / max(row.output_tokens, 1)
            predicted.append((prefill_s + timing.request_s(row.prompt_tokens), decode_s + others_s))
        else:
            predicted.append((timing.prefill_s(row.prompt_tokens, row.batch), decode_s))
    return np.array(predicted)


def ratios(gpu: Gpu, rows: list[Measurement]) -> NDArray[np.float64]:
    """Modelled over measured, for prefill and decode."""
    return np.asarray(predict(gpu, rows) / [(row.prefill_s, row.decode_s) for row in rows])


def median_errors(gpu: Gpu, rows: list[Measurement]) -> tuple[float | None, float | None]:
    errors = np.abs(ratios(gpu, rows) - 1).T if rows else np.zeros((2, 0))
    prefill, decode = (None if np.isnan(phase).all() else float(np.nanmedian(phase)) for phase in errors)
    return prefill, decode


def fit(gpu: Gpu, rows: list[Measurement]) -> Gpu:
    from scipy.optimize import least_squares

    low, high = np.log(list(FITTED.values())).T
    start = np.clip(np.log([getattr(gpu, key) or 1e-9 for key in FITTED]), low, high)

    def changed(logs: NDArray[np.float64]) -> Gpu:
        return replace(gpu, **dict(zip(FITTED, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.append(np.nan_to_num(np.log(ratios(changed(logs), rows))), _PULL * (logs - start))

    fitted = changed(least_squares(residuals, start, bounds=(low, high), loss="soft_l1", f_scale=_OUTLIER_SCALE).x)
    return replace(fitted, **{key: float(f"{getattr(fitted, key):.4g}") for key in FITTED})

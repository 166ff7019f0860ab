"""Nudging estimates until the generated trace treats a cache as the real one does (the method of simulated moments).

Estimates taken one at a time miss how the real quantities go together, such as long contexts with short pauses.
"""

import copy
import math
from collections.abc import Callable
from functools import cache
from typing import TypedDict

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit, logit

from mrc import progress
from mrc.errors import MrcError
from mrc.generators.conversations import MOST_TENANTS
from mrc.generators.distribution import share_below
from mrc.generators.fitting.lru_stats import LruStats
from mrc.generators.generate import whole_table
from mrc.generators.keys import Document
from mrc.generators.recipe import parse_recipe
from mrc.generators.rng import Floats
from mrc.trace import PrefixTrace, Provenance

_WORKING_SET_SHARES = np.geomspace(0.001, 1, 13)
_TTLS_S = np.array([2, 6, 20, 60, 150, 300, 600, 1800, 3600, 4 * 3600, 86400, math.inf])
_INPUT_PERCENTILES = (10, 50, 90, 99)
# Residuals are in points of hit ratio. These are the points that a factor of e counts as.
_POINTS_FOR_TOTALS, _POINTS_FOR_LENGTHS, _POINTS_FOR_NUDGE = 25, 4, 1.5
_ORIGIN = "the fitted recipe"
_STEP = 0.15
_ROUNDS = 8
_ROWS_PER_EVALUATION, _MOST_SEEDS = 100_000, 6
# Far from any seed that a person would choose, so that their traces are never the ones fitted.
_FIRST_SEED = 2**62

#: Changes a workload by about a factor of exp(amount).
Knob = Callable[[Document, float], None]


def _scaling(name: str, *, only: tuple[float, float] = (0, 1)) -> Knob:
    """Scales a number, or the percentiles of a distribution from `only[0]` to `only[1]`."""

    def turn(workload: Document, amount: float) -> None:
        *tables, last = name.split(".")
        table = workload[tables[0]] if tables else workload
        if not isinstance(table[last], dict):
            table[last] *= math.exp(amount)
            return
        for key in table[last]:
            if only[0] <= (1 if key == "max" else share_below(key)) <= only[1]:
                table[last][key] *= math.exp(amount)

    return turn


def _odds(name: str) -> Knob:
    def turn(workload: Document, amount: float) -> None:
        workload[name] = float(expit(logit(min(workload[name], 0.995)) + amount)) if amount else workload[name]

    return turn


_LOW, _MIDDLE, _HIGH, _BODY = (0, 0.3), (0.4, 0.8), (0.85, 1), (0, 0.8)
_KNOBS: list[tuple[str, Knob]] = [
    *((name, _scaling(name)) for name in ("arrivals.rate", "arrivals.cv", "message_tokens", "system_tokens")),
    *((name, _scaling(name)) for name in ("tenants", "tenant_zipf")),
    *((name, _scaling(name, only=part)) for name in ("turns", "first_tokens", "pause") for part in (_BODY, _HIGH)),
    *(("think", _scaling("think", only=part)) for part in (_LOW, _MIDDLE, _HIGH)),
    *((name, _odds(name)) for name in ("pause_share", "restart", "system_share")),
]


def _has(workload: Document, name: str) -> bool:
    first, _, second = name.partition(".")
    return first in workload and (not second or second in workload[first])


def make_valid(workload: Document) -> Document:
    """The workload with each value moved into its range, and its percentiles in order."""
    for name, value in workload.items():
        if name != "arrivals" and isinstance(value, dict):
            least, most = (0.001, 3e9) if name in ("think", "pause") else (1, 1e5 if name == "turns" else 1e9)
            ordered = np.maximum.accumulate(np.clip(list(value.values()), least, most))
            workload[name] = dict(zip(value, ordered.tolist(), strict=True))
    if "tenants" in workload:
        workload["tenants"] = min(max(round(workload["tenants"]), 1), MOST_TENANTS)
        workload["tenant_zipf"] = min(workload["tenant_zipf"], 10)
    if "cv" in workload["arrivals"]:
        workload["arrivals"]["cv"] = min(max(workload["arrivals"]["cv"], 0.3), 6)
    retries = [name for name in ("edit", "regenerate", "restart") if name in workload]
    excess = max(1, sum(workload[name] for name in retries))
    workload |= {name: workload[name] / excess for name in retries}
    head_tokens = workload.get("common_tokens", 0) + workload.get("system_tokens", {}).get("p50", 0)
    workload["context_limit_tokens"] = min(max(workload["context_limit_tokens"], math.ceil(1.2 * head_tokens)), 10**9)
    return workload


class FitErrors(TypedDict):
    lru_mean_points: float
    lru_worst_points: float
    ttl_worst_points: float
    requests_ratio: float
    input_tokens_ratio: float


class FitTarget:
    """The real trace's figures, against which recipes are tried. `share` of its conversations are in `real`."""

    def __init__(self, real: LruStats, share: float) -> None:
        self._share = share
        self._capacities = np.ceil(_WORKING_SET_SHARES * real.blocks.key_count).astype(np.int64)
        self._seeds = min(math.ceil(_ROWS_PER_EVALUATION / len(real.time_s)), _MOST_SEEDS)
        self._figures = self._measure(real)

    def _measure(self, lru: LruStats) -> Floats:
        return np.concatenate(
            [
                100 * lru.hit_ratios(self._capacities),
                100 * lru.ttl_hit_ratios(_TTLS_S),
                _POINTS_FOR_TOTALS * np.log([len(lru.time_s), lru.total_tokens]),
                _POINTS_FOR_LENGTHS * np.log1p(np.percentile(lru.blocks.input_tokens, _INPUT_PERCENTILES)),
            ]
        )

    def residuals(self, document: Document, first_seed: int = _FIRST_SEED) -> Floats:
        figures = []
        for seed in range(first_seed, first_seed + self._seeds):
            recipe = parse_recipe(document | {"seed": seed, "scale": {"users": self._share}}, _ORIGIN)
            try:
                generated = PrefixTrace(whole_table(recipe, _ORIGIN), Provenance(), _ORIGIN)
            except MrcError:
                # Nothing arrived, which is as far from the real trace as can be.
                figures.append(np.zeros_like(self._figures))
            else:
                figures.append(self._measure(LruStats(generated)))
        return np.asarray(np.mean(figures, axis=0) - self._figures)

    def errors(self, document: Document) -> FitErrors:
        """How far the generated traces are from the real one, on seeds that played no part in the fit."""
        residuals = self.residuals(document, _FIRST_SEED + _MOST_SEEDS)
        by_size, by_ttl, totals, _ = np.split(residuals, np.cumsum([len(self._capacities), len(_TTLS_S), 2]))
        requests, input_tokens = np.exp(totals / _POINTS_FOR_TOTALS).tolist()
        return {
            "lru_mean_points": float(np.abs(by_size).mean()),
            "lru_worst_points": float(np.abs(by_size).max()),
            "ttl_worst_points": float(np.abs(by_ttl).max()),
            "requests_ratio": requests,
            "input_tokens_ratio": input_tokens,
        }


def calibrate(document: Document, target: FitTarget) -> Document:
    """The document, with its one workload nudged towards the target."""
    knobs = [knob for name, knob in _KNOBS if _has(document["workload"][0], name)]

    def turned(amounts: Floats) -> Document:
        workload = copy.deepcopy(document["workload"][0])
        for knob, amount in zip(knobs, amounts, strict=True):
            knob(workload, float(amount))
        return document | {"workload": [make_valid(workload)]}

    @cache
    def residuals(*amounts: float) -> Floats:
        advance(residuals.cache_info().currsize)
        return np.append(target.residuals(turned(np.array(amounts))), _POINTS_FOR_NUDGE * np.array(amounts))

    known: list[tuple[Floats, Floats]] = []

    def slopes(amounts: Floats) -> Floats:
        # They cost a trace for each knob, so are used again nearby. Counts move in whole steps, so steps are wide.
        if not known or np.abs(amounts - known[-1][0]).max() > _STEP:
            nudged = [residuals(*(amounts + _STEP * unit)) for unit in np.eye(len(knobs))]
            known.append((amounts.copy(), np.transpose(nudged - residuals(*amounts)) / _STEP))
        return known[-1][1]

    start = np.zeros(len(knobs))
    with progress.task("Fitting a recipe", _ROUNDS * (len(knobs) + 1)) as advance:
        fitted = least_squares(lambda x: residuals(*x), start, slopes, bounds=(-2, 2), max_nfev=_ROUNDS, ftol=0.03)
    return turned(fitted.x)

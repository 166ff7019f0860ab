"""From a prefix trace to a recipe fitted to it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mrc.generators.fitting.calibrate import FitErrors, FitTarget, calibrate, make_valid
from mrc.generators.fitting.content import lengths, sharing
from mrc.generators.fitting.follow_ups import FollowUps, Matches, inferred_conversations, logged_conversations
from mrc.generators.fitting.lru_stats import LruStats
from mrc.generators.fitting.pacing import Pacing
from mrc.generators.keys import Document
from mrc.generators.recipe import RECIPE_VERSION
from mrc.generators.rng import Ints, Rng
from mrc.trace import PrefixTrace

# Larger traces are calibrated on a sample of their conversations, against a recipe with as few users.
_MOST_ROWS = 100_000
_GOOD_ENOUGH_POINTS = 4
# Stored in recipes and traces. It also seeds the workload, so another would change every fit.
_NAME = "twin"
_UNITS_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATIONS = ("duration", "think", "pause", "lead_in", "step", "every")


@dataclass(frozen=True)
class Fit:
    document: Document
    errors: FitErrors

    @property
    def misfit_points(self) -> float:
        return max(self.errors["lru_worst_points"], self.errors["ttl_worst_points"])


def fit(trace: PrefixTrace) -> Fit:
    """The trace must have times that span more than an instant."""
    lru = LruStats(trace)
    matches = Matches.of(lru)
    logged = logged_conversations(trace)
    best = None if logged is None else _fit_to(trace, lru, matches, logged)
    # Logged ids may stand for users, or for sessions that hold many threads. The prompts may then say more.
    if best is None or best.misfit_points > _GOOD_ENOUGH_POINTS:
        inferred = _fit_to(trace, lru, matches, inferred_conversations(lru, matches))
        best = inferred if best is None or inferred.misfit_points < best.misfit_points else best
    return best


def _fit_to(trace: PrefixTrace, lru: LruStats, matches: Matches, conversation: Ints) -> Fit:
    target = _target(trace, lru, conversation)
    document = _readable(calibrate(estimate(trace, lru, matches, conversation), target))
    return Fit(document, target.errors(document))


def estimate(trace: PrefixTrace, lru: LruStats, matches: Matches, conversation: Ints) -> Document:
    """The recipe that the trace's own statistics suggest, before any calibration."""
    follow_ups = FollowUps(lru, matches, conversation)
    pacing = Pacing(lru.time_s, follow_ups)
    workload = {"name": _NAME, "arrivals": pacing.arrivals(), **pacing.turns(), **pacing.gaps()}
    workload |= sharing(lru, matches, pacing.surely_opens)
    workload |= lengths(lru, follow_ups, pacing.surely_opens, trace.numbers("output_tokens", np.int64))
    codes, models = trace.labels("model")
    if model := models[np.bincount(codes).argmax()]:
        workload["model"] = model
    document = {"version": RECIPE_VERSION, "duration": pacing.duration_s, "workload": [make_valid(workload)]}
    return document | ({"hash_block_tokens": trace.hash_block_tokens} if trace.hash_block_tokens else {})


def _target(trace: PrefixTrace, lru: LruStats, conversation: Ints) -> FitTarget:
    if len(trace) <= _MOST_ROWS:
        return FitTarget(lru, 1)
    is_kept = Rng.seeded(0).numbered(conversation).chance("sample", _MOST_ROWS / len(trace))
    is_kept |= conversation == 0
    return FitTarget(LruStats(replace(trace, table=trace.table.filter(is_kept))), float(is_kept.mean()))


def _readable(value: Any, name: str = "") -> Any:
    """Three significant digits, and durations with a unit."""
    if isinstance(value, dict) and "max" in value:
        percentiles = {key: _readable(item, name) for key, item in value.items()}
        return percentiles if len(set(percentiles.values())) > 1 else percentiles["max"]
    if isinstance(value, dict):
        return {key: _readable(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_readable(item, name) for item in value]
    if name in _DURATIONS:
        unit = next((unit for unit, unit_s in _UNITS_S.items() if value >= 2 * unit_s), "s")
        return f"{_readable(value / _UNITS_S[unit]):g}{unit}"
    if not isinstance(value, float):
        return value if isinstance(value, str | bool) else int(value)
    if name in ("edit", "regenerate", "restart"):
        return math.floor(value * 1000) / 1000
    rounded = float(f"{value:.3g}")
    return round(rounded) if rounded.is_integer() or (name.endswith("_tokens") and rounded >= 1) else rounded

"""The models that a log names, and the traffic of some of them."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.replay.scoring import Rules
from mrc.trace import PrefixTrace, Trace
from mrc.trace.columns import with_column
from mrc.warnings import ResultWarning

#: What stands for the model of requests that name none.
NO_MODEL = "(none)"
_NAMES_SHOWN = 8


def logged_models(trace: Trace) -> dict[str, int]:
    """The requests of each, the busiest first."""
    codes, names = trace.labels("model")
    counts: dict[str, int] = {}
    for name, count in zip(names, np.bincount(codes).tolist(), strict=True):
        counts[name or NO_MODEL] = counts.get(name or NO_MODEL, 0) + count
    return dict(sorted(counts.items(), key=lambda item: -item[1]))


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def matching(patterns: Iterable[str], names: Sequence[str], flag: str) -> list[str]:
    """A pattern is a name as it is logged, or else has wildcards and any letter case."""
    found = set()
    for pattern in patterns:
        alike = (name for name in names if fnmatchcase(name.lower(), pattern.lower()))
        if not (matched := [pattern] if pattern in names else list(alike)):
            raise MrcError(f"{flag} {pattern!r} matches no model of the log, which has {some_of(names)}.")
        found.update(matched)
    return [name for name in names if name in found]


class MixedLog:
    """A log whose models are replayed apart, each with the times and the warm-up that it has in the whole."""

    def __init__(self, trace: Trace, rules: Rules) -> None:
        if not isinstance(trace, PrefixTrace):
            raise MrcError(f"only requests can be told apart by model, and {trace.origin} is a trace of objects.")
        self._trace, self._table = trace, trace.table
        time_us, self._first_scored = rules.schedule(trace)
        self.scored_duration_s = 0.0 if time_us is None else float(time_us[-1] - time_us[self._first_scored]) / 1e6
        if rules.rate is not None and time_us is not None:
            self._table = with_column(trace.table, "time_s", time_us / 1e6)
        self._codes, self._names = trace.labels("model")
        classes = tuple(filter(None, trace.labels("class")[1]))
        self._provenance = msgspec.structs.replace(trace.provenance, whole_log_classes=classes)

    def _rows_of(self, names: Sequence[str]) -> Array:
        wanted = set(names)
        return np.array([(name or NO_MODEL) in wanted for name in self._names]).take(self._codes)

    def scored_requests(self, names: Sequence[str]) -> int:
        return int(self._rows_of(names)[self._first_scored :].sum())

    def only(self, names: Sequence[str]) -> tuple[PrefixTrace, dict[str, Any]]:
        """The requests of these models, and the options that then take the place of those for the whole."""
        is_kept, origin = self._rows_of(names), f"{self._trace.origin}, only {some_of(names)}"
        if not self.scored_requests(names):
            raise MrcError(f"--warmup leaves nothing to score of {origin}.")
        trace = PrefixTrace.build(self._table.filter(pa.array(is_kept)), self._provenance, origin)
        return trace, {"warmup": int(is_kept[: self._first_scored].sum()) or None, "rate": None}


def served_as_one(names: Sequence[str], model: str, remedy: str) -> list[ResultWarning]:
    if len(names := [name for name in names if name != NO_MODEL]) < 2:
        return []
    text = f"The trace names {len(names):,} models: {some_of(names)}. One fleet serves them all as {model}. {remedy}"
    return [ResultWarning("several-models", text)]

"""When conversations start, or objects are asked for. It knows nothing of their content.

Points one unit apart on average are laid along the integral of the rate, so every way to vary the rate combines with
every other, and with uneven gaps.
"""

import math
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from msgspec import Meta

from mrc.errors import MrcError
from mrc.generators.cycle import Cycle
from mrc.generators.keys import LONGEST_S, Count, Period, RecipeTable, Seconds, Share
from mrc.generators.rng import GOLDEN_RATIO, Floats, Ints, Rng
from mrc.options.tables import impossible

_DAY_S = 86400.0
_DAILY_STEPS = 288
_STEPS_PER_WINDOW = 4096
# Random stays repeat after this many, which is two weeks of one-minute stays.
_STAYS = 20_000

RelativeRate = Annotated[float, Meta(ge=0, le=1e12)]
Variation = Annotated[float, Meta(ge=0.1, le=20)]


class OnOff(RecipeTable, frozen=True, kw_only=True):
    on_s: Annotated[Period, Meta(description="mean busy spell")]
    off_s: Annotated[Period, Meta(description="mean silence, which live conversations sit out")]

    def cycle(self, rng: Rng) -> Cycle:
        stays = rng.numbered(np.arange(_STAYS)).exponential("stay")
        return Cycle(stays * np.tile([self.on_s, self.off_s], _STAYS // 2), np.tile([1.0, 0.0], _STAYS // 2))


class State(RecipeTable, frozen=True, kw_only=True):
    level: Annotated[RelativeRate, Meta(description="relative rate")]
    stay_s: Annotated[Period, Meta(description="mean stay")]


class Daily(RecipeTable, frozen=True, kw_only=True):
    swing: Annotated[Share, Meta(description="relative height")]
    peak_s: Annotated[Seconds, Meta(description="time of day; traces start at midnight")] = Seconds("14h")

    def cycle(self) -> Cycle:
        days = (np.arange(_DAILY_STEPS) + 0.5) / _DAILY_STEPS - self.peak_s / _DAY_S
        return Cycle(np.full(_DAILY_STEPS, _DAY_S / _DAILY_STEPS), 1 + self.swing * np.cos(2 * np.pi * days))


class Periods(tuple[float, ...]):
    """One duration, or a list of them."""

    def __new__(cls, value: Any) -> Self:
        return super().__new__(cls, map(Period, value if isinstance(value, list) else [value]))


class Profile(RecipeTable, frozen=True, kw_only=True):
    step_s: Annotated[Periods, Meta(description="duration of all levels, or a list")]
    levels: Annotated[tuple[RelativeRate, ...], Meta(description="relative rates, which repeat")]

    def __post_init__(self) -> None:
        if not any(self.levels):
            raise impossible(".levels", list(self.levels), "above zero somewhere", [1])
        if len(self.step_s) not in (1, len(self.levels)):
            raise MrcError(f".step must be one duration, or {len(self.levels)} of them: one for each level.")

    def cycle(self) -> Cycle:
        steps_s = np.broadcast_to(self.step_s, len(self.levels))
        return Cycle(steps_s, np.array(self.levels) / np.average(self.levels, weights=steps_s))


class Crowd(RecipeTable, frozen=True, kw_only=True):
    at_s: Annotated[Seconds, Meta(description="start")]
    times: Annotated[float, Meta(ge=1, le=10**6, description="peak multiple of the rate")]
    rise_s: Annotated[Period, Meta(description="time to peak")] = Period("1m")
    fade_s: Annotated[Period, Meta(description="decay time constant")] = Period("10m")

    def edges_s(self) -> Floats:
        fading_s = self.rise_s + np.linspace(0, 16 * self.fade_s, 257)
        return self.at_s + np.concatenate([np.linspace(0, self.rise_s, 32, endpoint=False), fading_s])

    def level(self, time_s: Floats) -> Floats:
        risen = np.clip((time_s - self.at_s) / self.rise_s, 0, 1)
        fades = np.maximum(time_s - self.at_s - self.rise_s, 0) / self.fade_s
        return np.asarray(1 + (self.times - 1) * risen * np.exp(-fades) * (fades < 16))


class Cohort(RecipeTable, frozen=True, kw_only=True):
    size: Annotated[Count, Meta(description="how many, first at `start`")]
    every_s: Annotated[Period | None, Meta(description="time between cohorts")] = None


class Arrivals(RecipeTable, frozen=True, kw_only=True):
    rate: Annotated[float, Meta(ge=0, le=10**9, description="new conversations, or accesses, a second")] = 0.0
    cv: Annotated[Variation, Meta(description="coefficient of variation of Weibull gaps; 1 is Poisson")] = 1.0
    lead_in_s: Annotated[Seconds, Meta(description="unrecorded traffic before time zero, unless `start` is later")] = (
        Seconds(0)
    )
    start_s: Annotated[Seconds, Meta(description="first arrivals")] = Seconds(0)
    end_s: Annotated[Period, Meta(description="last arrivals")] = Period(LONGEST_S)
    on_off: Annotated[OnOff | None, Meta(description="busy spells and silences")] = None
    states: Annotated[tuple[State, ...], Meta(description="a Markov-modulated rate")] = ()
    daily: Annotated[Daily | None, Meta(description="a daily cosine")] = None
    profile: Annotated[Profile | None, Meta(description="a repeating shape")] = None
    crowds: Annotated[tuple[Crowd, ...], Meta(description="flash crowds, on top of the rate")] = ()
    cohort: Annotated[Cohort | None, Meta(description="conversations that start together, on top of the rate")] = None

    def __post_init__(self) -> None:
        if not (self.rate or self.cohort):
            raise MrcError(".rate is missing or 0, so nothing arrives. It must be above zero, such as 0.5.")
        if self.end_s <= self.start_s:
            raise impossible(".end", f"{self.end_s:g}s", "after start", f"{self.start_s + 1:g}s")
        if self.states and (len(self.states) < 2 or not any(state.level for state in self.states)):
            raise MrcError(".states needs two or more states, and a level above zero in one of them.")

    @property
    def lasting_rate(self) -> float:
        """Arrivals a second in the long run."""
        in_cohorts = self.cohort.size / self.cohort.every_s if self.cohort and self.cohort.every_s else 0
        return self.rate + in_cohorts if self.end_s == LONGEST_S else 0


class Starts(NamedTuple):
    """A block of arrivals. No later block has one before `complete_s`."""

    numbers: Ints
    time_s: Floats
    #: Uniform, and evenly spread over a cohort, whose total work would otherwise swing with a few long conversations.
    quantile: Floats
    complete_s: float


class ArrivalProcess:
    """One seed's course of an arrival process, up to `end_s`."""

    def __init__(self, arrivals: Arrivals, users: float, end_s: float, rng: Rng) -> None:
        self._end_s = min(end_s, arrivals.end_s)
        self._arrivals, self._rng = arrivals, rng
        self._rate = self._mean_rate = arrivals.rate * users
        self._cycles = [shape.cycle() for shape in (arrivals.daily, arrivals.profile) if shape]
        if arrivals.states:
            self._cycles.append(_markov_cycle(arrivals.states, rng.named("states")))
        self._gate = None
        if spells := arrivals.on_off:
            self._gate = spells.cycle(rng.named("on_off"))
            self._cycles.append(self._gate)
            self._rate *= (spells.on_s + spells.off_s) / spells.on_s
        cohort = arrivals.cohort
        self._cohort_size = max(1, round(cohort.size * users)) if cohort else 0
        self._every_s = (cohort and cohort.every_s) or LONGEST_S
        self._cohorts = max(0, math.ceil((self._end_s - arrivals.start_s) / self._every_s))
        self._first_s = arrivals.start_s or -arrivals.lead_in_s
        windows_s = [cycle.period_s * max(1, _STEPS_PER_WINDOW // len(cycle.levels)) for cycle in self._cycles]
        self._window_s = min(windows_s, default=LONGEST_S)

    def after(self, start_s: Floats, elapsed_s: Floats) -> Floats:
        """The times that are `elapsed_s` after `start_s`, not counting silences."""
        if self._gate is None:
            return start_s + elapsed_s
        return np.maximum(start_s, self._gate.time_s(self._gate.area(start_s) + elapsed_s))

    def arrivals_by(self, time_s: float) -> float:
        """Those expected at the rate. The first window is integrated, since one rare burst may outweigh the mean."""
        for edges_s, areas in self._windows():
            return float(np.interp(time_s, edges_s, areas) + self._mean_rate * max(0, time_s - edges_s[-1]))
        return 0

    @property
    def expected_arrivals(self) -> float:
        """From time zero to the end."""
        return self.arrivals_by(self._end_s) - self.arrivals_by(0) + self._cohort_size * self._cohorts

    @property
    def simultaneous_arrivals(self) -> float:
        """The most that share one time: a cohort, and those between two neighbouring floats."""
        return self._cohort_size * bool(self._cohorts) + self._rate * math.ulp(self._first_s)

    def rate_changes_by(self, time_s: float) -> float:
        """The steps of its cycles that are worked through, whether or not anything arrives in them."""
        per_window = max([_STEPS_PER_WINDOW, *(len(cycle.levels) for cycle in self._cycles)])
        return (time_s - self._first_s) / self._window_s * per_window

    def starts(self, most_at_once: int) -> Iterator[Starts]:
        """All arrivals. Their numbers and times do not depend on `most_at_once`."""
        streams = [self._at_rate(most_at_once)] if self._rate else []
        streams += [self._in_cohorts(most_at_once)] if self._arrivals.cohort else []
        reached_s = [-math.inf] * len(streams)
        while (behind_s := min(reached_s, default=math.inf)) < math.inf:
            index = reached_s.index(behind_s)
            block = next(streams[index], None)
            reached_s[index] = block.complete_s if block else math.inf
            if block:
                yield block._replace(numbers=block.numbers * len(streams) + index, complete_s=min(reached_s))

    def _in_cohorts(self, most_at_once: int) -> Iterator[Starts]:
        size, first_s, every_s = self._cohort_size, self._arrivals.start_s, self._every_s
        offset, total, done = self._rng.uniform("cohort"), size * self._cohorts, 0
        while done < total:
            numbers = np.arange(done, min(done + most_at_once, total))
            done += len(numbers)
            quantile = np.maximum((offset + numbers * GOLDEN_RATIO) % 1, 2.0**-53)
            yield Starts(numbers, first_s + numbers // size * every_s, quantile, first_s + done // size * every_s)

    def _at_rate(self, most_at_once: int) -> Iterator[Starts]:
        rng, shape = self._rng.named("gaps"), _weibull_shape(self._arrivals.cv)
        drawn, last_point, points = 0, 0.0, np.empty(0)
        for edges_s, areas in self._windows():
            last_area = np.interp(self._end_s, edges_s, areas)
            while last_point < last_area or (len(points) and points[0] < last_area):
                if not len(points):
                    numbers = np.arange(drawn, drawn + most_at_once)
                    gaps = rng.numbered(numbers).exponential("gap") ** (1 / shape) / math.gamma(1 + 1 / shape)
                    gaps[0] += last_point
                    points = np.cumsum(gaps)
                    drawn, last_point = drawn + len(numbers), float(points[-1])
                if inside := int(np.searchsorted(points, last_area)):
                    numbers = drawn - len(points) + np.arange(inside)
                    time_s = np.interp(points[:inside], areas, edges_s)
                    points = points[inside:]
                    complete_s = edges_s[-1] if len(points) else time_s[-1]
                    yield Starts(numbers, time_s, rng.numbered(numbers).uniform("luck"), float(complete_s))

    def _windows(self) -> Iterator[tuple[Floats, Floats]]:
        """Successive spans of time, as the instants at which the rate changes and the arrivals expected by each."""
        arrivals, first_s, span_s, area = self._arrivals, self._first_s, self._window_s, 0.0
        for window in count():
            start_s, end_s = first_s + window * span_s, min(first_s + (window + 1) * span_s, arrivals.end_s)
            if start_s >= self._end_s:
                return
            steps = [cycle.edges_s(start_s, end_s) for cycle in self._cycles]
            steps += [crowd.edges_s() for crowd in arrivals.crowds]
            edges_s = np.unique(np.clip(np.concatenate([[start_s, end_s], *steps]), start_s, end_s))
            middles_s, expected = (edges_s[1:] + edges_s[:-1]) / 2, np.diff(edges_s) * self._rate
            shapes: list[Cycle | Crowd] = [*self._cycles, *arrivals.crowds]
            for shape in shapes:
                expected *= shape.level(middles_s)
            areas = np.cumsum(np.concatenate([[area], expected]))
            area = float(areas[-1])
            yield edges_s, areas


def _markov_cycle(states: tuple[State, ...], rng: Rng) -> Cycle:
    levels, stays_s = np.array([(state.level, state.stay_s) for state in states]).T
    visits = rng.numbered(np.arange(_STAYS))
    jumps = 1 + (visits.uniform("jump") * (len(states) - 1)).astype(np.int64)
    visited = (np.cumsum(jumps) - jumps[0]) % len(states)
    # Every state is visited equally often, so the mean level is weighted by the stays alone.
    return Cycle(visits.exponential("stay") * stays_s[visited], levels[visited] / np.average(levels, weights=stays_s))


def _weibull_shape(cv: float) -> float:
    if cv == 1:
        return 1.0
    from scipy.optimize import brentq  # Slow to import, and seldom needed.

    def excess(shape: float) -> float:
        return math.lgamma(1 + 2 / shape) - 2 * math.lgamma(1 + 1 / shape) - math.log1p(cv**2)

    return float(brentq(excess, 0.05, 50))

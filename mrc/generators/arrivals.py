"""When conversations start, or objects are asked for. It knows nothing of their content.

Points one unit apart on average are laid along the integral of the rate, so every way to vary the rate combines with
every other, and with uneven gaps.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from mrc.errors import MrcError
from mrc.generators.cycle import Cycle
from mrc.generators.dice import Dice, Floats, Ints
from mrc.generators.keys import INSTANT, LONGEST_S, PERIOD, SHARE, ListOf, Number, Table, impossible, key

_DAY_S = 86400.0
_DAILY_STEPS = 288
# Random stays repeat after this many, which is two weeks of one-minute stays.
_STAYS = 20_000
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True, kw_only=True)
class OnOff:
    on_s: float = key(PERIOD, "mean length of a busy spell")
    off_s: float = key(PERIOD, "mean length of a silence, which conversations under way sit out too")

    def cycle(self, dice: Dice) -> Cycle:
        stays = dice.numbered(np.arange(_STAYS)).exponential("stay")
        return Cycle(stays * np.tile([self.on_s, self.off_s], _STAYS // 2), np.tile([1.0, 0.0], _STAYS // 2))


@dataclass(frozen=True, kw_only=True)
class State:
    level: float = key(Number(), "the rate in this state, relative to the other states")
    stay_s: float = key(PERIOD, "mean stay before a jump to any other state")


@dataclass(frozen=True, kw_only=True)
class Daily:
    swing: float = key(SHARE, "how far the rate rises and falls, as a share of its mean")
    peak_s: float = key(INSTANT, "time of day of the peak; a trace starts at midnight", 14 * 3600.0)

    def cycle(self) -> Cycle:
        days = (np.arange(_DAILY_STEPS) + 0.5) / _DAILY_STEPS - self.peak_s / _DAY_S
        return Cycle(np.full(_DAILY_STEPS, _DAY_S / _DAILY_STEPS), 1 + self.swing * np.cos(2 * np.pi * days))


def _steps(value: object, where: str) -> tuple[float, ...]:
    return ListOf(PERIOD)(value, where) if isinstance(value, list) else (PERIOD(value, where),)


@dataclass(frozen=True, kw_only=True)
class Profile:
    step_s: tuple[float, ...] = key(_steps, "how long each level lasts: one time for all, or a list")
    levels: tuple[float, ...] = key(ListOf(Number()), "relative rates, which repeat")

    def check(self, where: str) -> None:
        if not any(self.levels):
            raise impossible(f"{where}.levels", list(self.levels), "above zero somewhere", [1])
        if len(self.step_s) not in (1, len(self.levels)):
            raise MrcError(f"{where}.step must be one duration, or {len(self.levels)} of them: one for each level.")

    def cycle(self) -> Cycle:
        steps_s = np.broadcast_to(self.step_s, len(self.levels))
        return Cycle(steps_s, np.array(self.levels) / np.average(self.levels, weights=steps_s))


@dataclass(frozen=True, kw_only=True)
class Crowd:
    at_s: float = key(INSTANT, "when the crowd starts to come")
    times: float = key(Number(1, 10**6), "the peak, as a multiple of the rate without the crowd")
    rise_s: float = key(PERIOD, "time to the peak", 60.0)
    fade_s: float = key(PERIOD, "time in which the extra rate falls by a factor of e", 600.0)

    def edges_s(self) -> Floats:
        fading_s = self.rise_s + np.linspace(0, 16 * self.fade_s, 257)
        return self.at_s + np.concatenate([np.linspace(0, self.rise_s, 32, endpoint=False), fading_s])

    def level(self, time_s: Floats) -> Floats:
        risen = np.clip((time_s - self.at_s) / self.rise_s, 0, 1)
        fades = np.maximum(time_s - self.at_s - self.rise_s, 0) / self.fade_s
        return np.asarray(1 + (self.times - 1) * risen * np.exp(-fades) * (fades < 16))


@dataclass(frozen=True, kw_only=True)
class Cohort:
    size: int = key(Number(1, 10**9, whole=True), "conversations that start at the same instant, at `start`")
    every_s: float | None = key(PERIOD, "time until the next cohort; without it there is one", None)


@dataclass(frozen=True, kw_only=True)
class Arrivals:
    rate: float = key(Number(0, 10**9), "new conversations (or accesses) a second, on average", 0.0)
    cv: float = key(Number(0.1, 20), "standard deviation of the gaps over their mean; 1 is Poisson", 1.0)
    lead_in_s: float = key(INSTANT, "unrecorded traffic before time zero, so that conversations are under way", 0.0)
    start_s: float = key(INSTANT, "time of the first arrivals", 0.0)
    end_s: float = key(PERIOD, "time after which nothing new arrives", LONGEST_S)
    on_off: OnOff | None = key(Table(OnOff), "busy spells and silences", None)
    states: tuple[State, ...] = key(ListOf(Table(State)), "the states of a Markov-modulated rate", ())
    daily: Daily | None = key(Table(Daily), "a daily cycle", None)
    profile: Profile | None = key(Table(Profile), "a repeating shape of your own", None)
    crowds: tuple[Crowd, ...] = key(ListOf(Table(Crowd)), "flash crowds, which come on top of the mean rate", ())
    cohort: Cohort | None = key(Table(Cohort), "conversations that start together, on top of the rate", None)

    def check(self, where: str) -> None:
        if not (self.rate or self.cohort):
            raise MrcError(f"{where}.rate is missing or 0, so nothing arrives. It must be above zero, such as 0.5.")
        if self.end_s <= self.start_s:
            raise impossible(f"{where}.end", f"{self.end_s:g}s", "after start", f"{self.start_s + 1:g}s")
        if self.states and (len(self.states) < 2 or not any(state.level for state in self.states)):
            raise MrcError(f"{where}.states needs two or more states, and a level above zero in one of them.")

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
    luck: Floats
    complete_s: float


class Clock:
    """One seed's course of an arrival process, up to `end_s`."""

    def __init__(self, arrivals: Arrivals, users: float, end_s: float, dice: Dice) -> None:
        self._end_s = min(end_s, arrivals.end_s)
        self._arrivals, self._users, self._dice = arrivals, users, dice
        self._rate = arrivals.rate * users
        self._cycles = [shape.cycle() for shape in (arrivals.daily, arrivals.profile) if shape]
        if arrivals.states:
            self._cycles.append(_markov_cycle(arrivals.states, dice.named("states")))
        self._gate = None
        if spells := arrivals.on_off:
            self._gate = spells.cycle(dice.named("on_off"))
            self._cycles.append(self._gate)
            self._rate *= (spells.on_s + spells.off_s) / spells.on_s

    def after(self, start_s: Floats, elapsed_s: Floats) -> Floats:
        """The times that are `elapsed_s` after `start_s`, not counting silences."""
        if self._gate is None:
            return start_s + elapsed_s
        return np.maximum(start_s, self._gate.time_s(self._gate.area(start_s) + elapsed_s))

    def starts(self, most_at_once: int) -> Iterator[Starts]:
        """All arrivals. Their numbers and times do not depend on `most_at_once`."""
        streams = [self._at_rate(most_at_once)] if self._rate else []
        streams += [self._in_cohorts(self._arrivals.cohort, most_at_once)] if self._arrivals.cohort else []
        reached_s = [-math.inf] * len(streams)
        while (behind_s := min(reached_s, default=math.inf)) < math.inf:
            index = reached_s.index(behind_s)
            block = next(streams[index], None)
            reached_s[index] = block.complete_s if block else math.inf
            if block:
                yield block._replace(numbers=block.numbers * len(streams) + index, complete_s=min(reached_s))

    def _in_cohorts(self, cohort: Cohort, most_at_once: int) -> Iterator[Starts]:
        size = max(1, round(cohort.size * self._users))
        offset = self._dice.uniform("cohort")
        first_s, every_s = self._arrivals.start_s, cohort.every_s or LONGEST_S
        total = size * math.ceil((self._end_s - first_s) / every_s)
        done = 0
        while done < total:
            numbers = np.arange(done, min(done + most_at_once, total))
            done += len(numbers)
            luck = np.maximum((offset + numbers * _GOLDEN_RATIO) % 1, 2.0**-53)
            yield Starts(numbers, first_s + numbers // size * every_s, luck, first_s + done // size * every_s)

    def _at_rate(self, most_at_once: int) -> Iterator[Starts]:
        dice, shape = self._dice.named("gaps"), _weibull_shape(self._arrivals.cv)
        drawn, last_point, points = 0, 0.0, np.empty(0)
        for edges_s, areas in self._windows():
            last_area = np.interp(self._end_s, edges_s, areas)
            while last_point < last_area or (len(points) and points[0] < last_area):
                if not len(points):
                    numbers = np.arange(drawn, drawn + most_at_once)
                    gaps = dice.numbered(numbers).exponential("gap") ** (1 / shape) / math.gamma(1 + 1 / shape)
                    gaps[0] += last_point
                    points = np.cumsum(gaps)
                    drawn, last_point = drawn + len(numbers), float(points[-1])
                if inside := int(np.searchsorted(points, last_area)):
                    numbers = drawn - len(points) + np.arange(inside)
                    time_s = np.interp(points[:inside], areas, edges_s)
                    points = points[inside:]
                    complete_s = edges_s[-1] if len(points) else time_s[-1]
                    yield Starts(numbers, time_s, dice.numbered(numbers).uniform("luck"), float(complete_s))

    def _windows(self) -> Iterator[tuple[Floats, Floats]]:
        """Successive spans of time, as the instants at which the rate changes and the arrivals expected by each."""
        arrivals = self._arrivals
        first_s = arrivals.start_s or -arrivals.lead_in_s
        span_s = min((cycle.period_s * max(1, 4096 // len(cycle.levels)) for cycle in self._cycles), default=LONGEST_S)
        area = 0.0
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


def _markov_cycle(states: tuple[State, ...], dice: Dice) -> Cycle:
    levels, stays_s = np.array([(state.level, state.stay_s) for state in states]).T
    visits = dice.numbered(np.arange(_STAYS))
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

"""`mrc check-policy`: run a policy on small generated traces, and check what must hold for every policy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.generators.synthesis import synthesize
from mrc.jit import uncompiled
from mrc.jit.arrays import Array
from mrc.options.commands import SynthOptions
from mrc.policies.cache import ABSENT, NONE
from mrc.policies.registry import blame
from mrc.policies.spec import OPT, PolicySpec
from mrc.replay.runner import Cell, Runner
from mrc.replay.scoring import Rules, first_scored_row
from mrc.replay.single import Replay
from mrc.replay.store import Store
from mrc.results import Result, Row
from mrc.trace import ObjectTrace, PrefixTrace, Trace

_WARMUP_STEPS = 10
_STEP_ROWS = 4
_OBJECTS = {"kind": "objects", "arrivals": {"rate": 1}, "keys": 200, "zipf": 0.9, "size_bytes": {"p50": 8, "p90": 20}}


class _FailedError(Exception):
    pass


@dataclass(frozen=True)
class _Trial:
    name: str
    trace: Trace
    choice: PolicySpec
    capacity: int
    in_bytes: bool = False
    ttl: str | None = None

    @property
    def runner(self) -> Runner:
        rules = Rules(warmup=_WARMUP_STEPS, ttl=self.ttl)
        return Runner(rules.prepare(self.trace)[0], rules.ttl_us, debug=True)

    def cell(self, runner: Runner) -> Cell:
        return Cell(self.choice, runner.least_capacity([self.choice]) - 1 + self.capacity, self.in_bytes)

    def hits(self) -> Array:
        runner = self.runner
        return runner.run(self.cell(runner)).hits


def run_checks(policy: str) -> Result:
    choice = PolicySpec.parse(policy)
    if not choice.layers:
        raise MrcError("opt is a bound, not a policy that can be checked.")
    trials = [trial for trial in _trials(choice) if _suits(trial)]
    if not trials:
        raise choice.refusal("it suits none of the generated traces")
    rows: list[Row] = []
    for check in _CHECKS:
        # Compiled code can crash on a fault that the uncompiled runs have just shown.
        if check is _compiles_to_the_same and not all(row["passed"] for row in rows):
            break
        problem = next(filter(None, (_problem(check, trial) for trial in trials)), None)
        rows.append({"check": check.__doc__, "passed": problem is None, "problem": problem})
    passed = all(row["passed"] for row in rows)
    return Result(
        **{
            "policy": choice.text,
            "passed": passed,
            "traces": [{"name": trial.name} for trial in trials],
            "checks": rows,
        }
    )


def _trials(choice: PolicySpec) -> Iterator[_Trial]:
    requests = synthesize(SynthOptions("chat", requests=120, context=0.2, set=["arrivals.lead_in=0s"]))
    objects = synthesize(SynthOptions({"version": 1, "requests": 1200, "workload": [_OBJECTS]}))
    assert isinstance(requests, PrefixTrace) and isinstance(objects, ObjectTrace)
    steps = pa.array(np.arange(len(objects)) // _STEP_ROWS)
    grouped = replace(objects, table=objects.table.append_column("step", steps))
    yield _Trial("requests", requests, choice, 150)
    yield _Trial("objects", objects, choice, 30)
    yield _Trial("steps of objects, in bytes", grouped, choice, 300, in_bytes=True)


def _suits(trial: _Trial) -> bool:
    try:
        trial.choice.check(trial.runner.workload)
    except MrcError:
        return False
    return True


def _problem(check: Callable[[_Trial], None], trial: _Trial) -> str | None:
    try:
        check(trial)
    except (_FailedError, MrcError) as error:
        return f"on {trial.name}: {error}"
    except Exception as error:
        if not trial.choice.own_files:
            raise
        return f"on {trial.name}: {blame(error, trial.choice.own_files[0])}"
    return None


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise _FailedError(problem)


def _stays_within_capacity(trial: _Trial) -> None:
    """runs within its capacity, from 1 up"""
    for sized in (replace(trial, capacity=capacity) for capacity in (1, 2, 5, trial.capacity)):
        runner = sized.runner
        setup = runner.setup(sized.cell(runner))
        replay = Replay(setup, trial.choice.create(setup))
        cache = replay.store.cache
        with uncompiled():
            for step in replay.steps():
                held = sum(map(cache.size, np.flatnonzero(cache.presence).tolist()))
                _require(held <= cache.capacity, f"it holds {held} of {cache.capacity} after step {step}")


def _gives_up_entries(trial: _Trial) -> None:
    """can evict everything that it holds, also after entries expire"""
    for timed in (trial, replace(trial, ttl="40s")):
        runner = timed.runner
        setup = runner.setup(timed.cell(runner))
        replay = Replay(setup, trial.choice.create(setup), runner.ttl_us)
        with uncompiled():
            replay.run()
            left = _drain(replay.store)
        _require(left == 0, f"evict finds no victim although {left} entries are left and none is pinned")


def _drain(store: Store) -> int:
    """Evict until the policy finds no victim, and return how many entries remain then."""
    cache = store.cache
    newcomer = int(np.flatnonzero(cache.presence == ABSENT)[0])
    while cache.presence.any():
        victim = store.policy.evict(cache, newcomer)
        if victim in (NONE, newcomer):
            return int(np.count_nonzero(cache.presence)) if victim == NONE else 0
        store.evict(victim)
        store.shed_surplus()
    return 0


def _never_beats_opt(trial: _Trial) -> None:
    """never beats opt, unless it prefetches"""
    runner = trial.runner
    cell = trial.cell(runner)
    outcome, bound = runner.run(cell), runner.run(cell._replace(choice=PolicySpec.parse(OPT))).hits.sum()
    hits = outcome.hits[first_scored_row(runner.workload) :].sum()
    _require(outcome.prefetched or hits <= bound, f"it hits {hits} and opt {bound}")


def _repeats(trial: _Trial) -> None:
    """repeats under the same seed"""
    _require(np.array_equal(trial.hits(), trial.hits()), "two runs differ. Draw only from setup.seed")


def _sees_no_future(trial: _Trial) -> None:
    """hits the same on the first half without the second, unless it is offline"""
    if not trial.choice.is_offline:
        runner = trial.runner
        first_half = trial.trace.table.slice(0, len(trial.trace) // 2)
        half = replace(trial, trace=replace(trial.trace, table=first_half)).runner
        whole, first = (one.run(trial.cell(runner)).hits for one in (runner, half))
        advice = "Read columns only at cache.row(), and hash cache.identity(key), not the key"
        _require(np.array_equal(whole[: len(first)], first), f"later rows change earlier hits. {advice}")


def _compiles_to_the_same(trial: _Trial) -> None:
    """compiles, and then hits the same"""
    runner = Runner(trial.runner.workload)
    _require(np.array_equal(runner.run(trial.cell(runner)).hits, trial.hits()), "compiled and uncompiled runs differ")


_CHECKS = _stays_within_capacity, _gives_up_entries, _never_beats_opt, _repeats, _sees_no_future, _compiles_to_the_same

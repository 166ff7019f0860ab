"""`mrc check-policy`: run a policy on small generated traces, and check what must hold for every policy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypedDict

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.generators.synthesis import synthesize
from mrc.jit import uncompiled
from mrc.jit.arrays import Array
from mrc.options.commands import SynthOptions
from mrc.policies.cache import ABSENT, NONE
from mrc.policies.sources import blame
from mrc.policies.spec import OPT, PolicySpec
from mrc.replay.runner import Cell, Runner
from mrc.replay.scoring import Rules
from mrc.replay.single import Replay
from mrc.replay.store import Store
from mrc.results import Result, Row, Table
from mrc.trace import ObjectTrace, PrefixTrace, Trace

_WARMUP_STEPS = 10
_STEP_ROWS = 4
_OBJECTS = {"kind": "objects", "arrivals": {"rate": 1}, "keys": 200, "zipf": 0.9, "size_bytes": {"p50": 8, "p90": 20}}


class Check(TypedDict):
    check: str | None
    passed: bool
    problem: str | None


class PolicyCheckResult(Result):
    policy: str
    passed: bool
    traces: Table[Row]
    checks: Table[Check]


class _FailedError(Exception):
    pass


@dataclass(frozen=True)
class _Case:
    name: str
    trace: Trace
    policy: PolicySpec
    capacity: int
    in_bytes: bool = False
    ttl: str | None = None

    @property
    def runner(self) -> Runner:
        rules = Rules(warmup=_WARMUP_STEPS, ttl=self.ttl)
        return Runner(rules.prepare(self.trace)[0], rules.ttl_us, debug=True)

    def cell(self, runner: Runner) -> Cell:
        return Cell(self.policy, runner.least_capacity([self.policy]) - 1 + self.capacity, self.in_bytes)

    def hits(self) -> Array:
        runner = self.runner
        return runner.run(self.cell(runner)).hits


def run_checks(text: str) -> PolicyCheckResult:
    policy = PolicySpec.parse(text)
    if policy.is_bound:
        raise MrcError("opt is a bound, not a policy that can be checked.")
    cases = [case for case in _cases(policy) if _suits(case)]
    if not cases:
        raise policy.refusal("it suits none of the generated traces")
    rows: list[Check] = []
    for check in _CHECKS:
        # Compiled code can crash on a fault that the uncompiled runs have just shown.
        if check is _compiles_to_the_same and not all(row["passed"] for row in rows):
            break
        problem = next(filter(None, (_problem(check, case) for case in cases)), None)
        rows.append({"check": check.__doc__, "passed": problem is None, "problem": problem})
    passed = all(row["passed"] for row in rows)
    return PolicyCheckResult(
        policy=policy.text, passed=passed, traces=[{"name": case.name} for case in cases], checks=rows
    )


def _cases(policy: PolicySpec) -> Iterator[_Case]:
    requests = synthesize(SynthOptions("chat", requests=120, context=0.2, set=["arrivals.lead_in=0s"]))
    objects = synthesize(SynthOptions({"version": 1, "requests": 1200, "workload": [_OBJECTS]}))
    assert isinstance(requests, PrefixTrace) and isinstance(objects, ObjectTrace)
    steps = pa.array(np.arange(len(objects)) // _STEP_ROWS)
    grouped = replace(objects, table=objects.table.append_column("step", steps))
    yield _Case("requests", requests, policy, 150)
    yield _Case("objects", objects, policy, 30)
    yield _Case("steps of objects, in bytes", grouped, policy, 300, in_bytes=True)


def _suits(case: _Case) -> bool:
    try:
        case.policy.check(case.runner.workload)
    except MrcError:
        return False
    return True


def _problem(check: Callable[[_Case], None], case: _Case) -> str | None:
    try:
        check(case)
    except (_FailedError, MrcError) as error:
        return f"on {case.name}: {error}"
    except Exception as error:
        if not case.policy.user_files:
            raise
        return f"on {case.name}: {blame(error, case.policy.user_files)}"
    return None


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise _FailedError(problem)


def _stays_within_capacity(case: _Case) -> None:
    """runs within its capacity, from 1 up"""
    for sized in (replace(case, capacity=capacity) for capacity in (1, 2, 5, case.capacity)):
        runner = sized.runner
        setup = runner.setup(sized.cell(runner))
        replay = Replay(setup, case.policy.create(setup))
        cache = replay.store.cache
        with uncompiled():
            for step in replay.steps():
                held = sum(map(cache.size, np.flatnonzero(cache.presence).tolist()))
                _require(held <= cache.capacity, f"it holds {held} of {cache.capacity} after step {step}")


def _gives_up_entries(case: _Case) -> None:
    """can evict everything that it holds, also after entries expire"""
    for timed in (case, replace(case, ttl="40s")):
        runner = timed.runner
        setup = runner.setup(timed.cell(runner))
        replay = Replay(setup, case.policy.create(setup), runner.ttl_us)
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


def _never_beats_opt(case: _Case) -> None:
    """never beats opt, unless it prefetches"""
    runner = case.runner
    cell = case.cell(runner)
    outcome, bound = runner.run(cell), runner.run(cell._replace(policy=PolicySpec.parse(OPT))).hits.sum()
    hits = outcome.hits[runner.workload.first_scored_row :].sum()
    _require(outcome.prefetched or hits <= bound, f"it hits {hits} and opt {bound}")


def _repeats(case: _Case) -> None:
    """repeats under the same seed"""
    _require(np.array_equal(case.hits(), case.hits()), "two runs differ. Draw only from setup.seed")


def _sees_no_future(case: _Case) -> None:
    """hits the same on the first half without the second, unless it is offline"""
    if not case.policy.is_offline:
        runner = case.runner
        first_half = case.trace.table.slice(0, len(case.trace) // 2)
        half = replace(case, trace=replace(case.trace, table=first_half)).runner
        whole, first = (one.run(case.cell(runner)).hits for one in (runner, half))
        advice = "Read columns only at cache.row(), and hash cache.identity(key), not the key"
        _require(np.array_equal(whole[: len(first)], first), f"later rows change earlier hits. {advice}")


def _compiles_to_the_same(case: _Case) -> None:
    """compiles, and then hits the same"""
    runner = Runner(case.runner.workload)
    _require(np.array_equal(runner.run(case.cell(runner)).hits, case.hits()), "compiled and uncompiled runs differ")


_CHECKS = _stays_within_capacity, _gives_up_entries, _never_beats_opt, _repeats, _sees_no_future, _compiles_to_the_same

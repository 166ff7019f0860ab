"""Loops give the same results however they are sliced, and stop when asked."""

import signal
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

import numpy as np
import pytest

import mrc
from mrc.fleet.loop.run import replay_fleet
from mrc.jit import inplace_kernel, slices, uncompiled
from mrc.jit.slices import StoppablePool, Stopped, interruptible, run_in_slices
from mrc.options.serving import SchedulerOptions
from mrc.policies.spec import PolicySpec
from mrc.replay.runner import Cell
from tests.fleet.cases import fleet_params, tier
from tests.policies.cases import Case

# Only a failing test waits this long.
PATIENCE_S = 120


class Interrupt(BaseException):
    pass


@pytest.fixture
def shortest_slices(monkeypatch):
    """Call it to end every slice after one item. It returns the positions that progress bars are then given."""
    shown = []

    def at_once(work, hurry=lambda: None):
        hurry()
        return work()

    @contextmanager
    def task(label, total):
        yield shown.append

    def switch():
        monkeypatch.setattr(slices, "interruptible", at_once)
        monkeypatch.setattr(slices, "task", task)
        return shown

    return switch


@pytest.mark.parametrize(("shape", "sizes"), [("requests", "5,20"), ("groups", "5,20"), ("bytes", "20B")])
def test_an_analysis_does_not_depend_on_slices(shortest_slices, shape, sizes):
    with uncompiled():
        trace = Case.random(shape, 2).runner().workload.trace.table
        options = {"policy": "lru,opt,arc+warm", "sizes": sizes, "warmup": 10, "ttl": "20s", "debug": True}
        analyze = partial(mrc.analyze, trace, **options, block_size=2 if shape == "requests" else None)
        whole, shown = analyze(), shortest_slices()
        assert analyze().to_dict() == whole.to_dict()
    assert set(range(1, 30)) <= set(shown)


@pytest.mark.parametrize(("shape", "timed"), [("requests", True), ("requests", False), ("groups", True)])
def test_a_fleet_does_not_depend_on_slices(shortest_slices, shape, timed):
    rules = SchedulerOptions(chunk_tokens=8, max_batch=4, group_delay_s=2, prefetch_lead_s=0.3, timeout_s=2, retries=1)
    fleet = fleet_params([tier(30, ttl_us=9_000_000), tier(20)], 2, scheduling=rules)

    def counts():
        outcome = replay_fleet(Case.random(shape, 1).runner(), fleet, timed=timed)
        by_row = outcome.prompts.tokens if outcome.prompts else outcome.accesses.ends_s
        times = outcome.ranks if outcome.requests is None else outcome.requests
        return [array.tolist() for array in (by_row, times, outcome.tiers, outcome.links.lanes)]

    with uncompiled():
        whole, shown = counts(), shortest_slices()
        assert counts() == whole
    assert set(range(1, 40)) <= set(shown)


@inplace_kernel
def count_up(counted, part):
    for item in range(part.start, part.stop):
        counted[0] += 1
        if part.ends_at(item + 1):
            return


def endless(started, ended):
    """A compiled loop that only a stop ends. `started` is set once it has outlasted a slice."""

    def loop(part):
        count_up(np.zeros(1, np.int64), part)
        started.set()

    try:
        run_in_slices("Counting", loop, 2**62)
    except BaseException as error:
        ended.put(type(error))
        raise


@contextmanager
def interrupted_once(event):
    """A real signal reaches the main thread after `event`, and must come out of the block."""

    def send():
        event.wait(PATIENCE_S)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def handle(*_):
        raise Interrupt

    before = signal.signal(signal.SIGUSR1, handle)
    try:
        with pytest.raises(Interrupt):
            threading.Thread(target=send).start()
            yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_signal_stops_the_replays_on_all_threads(monkeypatch):
    started, ended, both = threading.Event(), SimpleQueue(), threading.Barrier(2, timeout=PATIENCE_S)
    runner = Case.random("accesses", 1).runner()
    monkeypatch.setattr(runner, "run", lambda cell: (both.wait(), endless(started, ended)))
    with interrupted_once(started):
        list(runner.run_all([Cell(PolicySpec.parse("fifo"), size) for size in range(1, 9)], threads=2))
    assert [ended.get(timeout=PATIENCE_S) for _ in range(2)] == [Stopped] * 2


def test_a_signal_does_not_wait_for_work_that_cannot_stop():
    started, answer = threading.Event(), Future()
    with interrupted_once(started):
        interruptible(lambda: (started.set(), answer.result(PATIENCE_S)))
    answer.set_result(None)


def test_stopping_a_pool_stops_the_pools_inside_it():
    started, ended, outer = threading.Event(), SimpleQueue(), StoppablePool(1)

    def nested():
        with StoppablePool(1) as inner:
            inner.submit(endless, started, ended).result()

    job = outer.submit(nested)
    assert started.wait(PATIENCE_S)
    outer.shutdown(wait=False, cancel_futures=True)
    assert isinstance(job.exception(PATIENCE_S), Stopped)
    assert ended.get(timeout=PATIENCE_S) is Stopped

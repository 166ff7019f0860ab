"""The search skips fleets by these bounds, so no replay may beat one."""

import numpy as np
import pyarrow as pa
import pytest

from mrc.fleet.closed_loop import Waits
from mrc.fleet.latency import tpots_s
from mrc.fleet.setup import FleetSetup
from mrc.ingest import load
from mrc.options.serving import FleetOptions
from mrc.planning.bounds import Bounds
from mrc.planning.evaluation import evaluate
from tests.traffic import conversations, picker, random_fleet, requests


def replayed(seed):
    pick = picker(seed)
    shape = pick(4, 120), pick(1, 4), pick(0.1, 3.0), pick(None, 0.0, 2.0), pick(2, 600)
    trace = conversations(*shape, gap_s=pick(0.05, 0.5, 4), turn_tokens=pick(1024, 30_000), stores_replies=True)
    options = random_fleet(pick) | {
        "block_size": 512,
        "warmup": pick(None, "30%"),
        "engine": pick(None, "vllm", "sglang"),
    }
    if seed % 8 == 0:
        trace = conversations(200, 2, 3.0, pick(None, 1.0), gap_s=0.5, turn_tokens=30_000, stores_replies=True)
        options = {key: value for key, value in options.items() if not key.startswith(("prefill", "max", "clients"))}
    drive = f"nvme={pick('2TB', '30TB', '300TB', '3000TB')},write={pick('write-back', 'write-through', 'selective')}"
    setup = FleetSetup(FleetOptions(**options, tier=["dram=64GiB", drive]))
    simulator = setup.prepare(load(trace))
    return Bounds(simulator.runner, setup.system), simulator.run(setup.system)


def test_no_replay_beats_a_bound():
    said = {"too few": 0, "worn": 0, "tight": 0}
    for seed in range(80):
        bounds, run = replayed(seed)
        if not run.is_served.any():
            continue
        layout, found, idle = run.layout, evaluate(run, bounds), bounds.idle(run.layout.params)
        assert idle.duration_s <= run.duration_s * (1 + 1e-9), seed
        assert (idle.ttfts_s <= run.times.latency_s[~run.is_refused] + 1e-9).all(), seed
        assert not (idle.tpots_s > tpots_s(run)[~run.is_refused] + 1e-9).any(), seed
        sides = filter(None, (layout.params, layout.params.decode))
        too_few, is_worn = (
            any(side.nodes < bounds.least_nodes(layout, side) for side in sides),
            bounds.wears_out(layout),
        )
        assert found.is_overloaded or not too_few, seed
        assert "the endurance of nvme" in found.broken or not is_worn, seed
        is_tight = not run.times.is_open.all() and idle.duration_s > 0.8 * run.duration_s
        said = {name: said[name] + holds for name, holds in zip(said, (too_few, is_worn, is_tight), strict=True)}
    assert min(said.values()) >= 2, said


def test_earliest_ends_are_those_of_a_plain_loop():
    random = np.random.default_rng(0)
    awaited = np.maximum(np.arange(500) - random.integers(1, 4, 500), -1)
    offset_s, think_s, takes_s = random.uniform(0, 300, 500), *random.uniform(0, 3, (2, 500))
    ends_s = []
    for row, before in enumerate(awaited):
        ends_s.append(max(offset_s[row], ends_s[before] + think_s[row] if before >= 0 else 0) + takes_s[row])
    waits = Waits(awaited, offset_s, offset_s, think_s, awaited < 0)
    assert waits.earliest_ends_s(takes_s) == pytest.approx(ends_s)


def test_a_held_turn_may_hit_what_was_logged_after_it():
    paths = [[(0, 1024)], [(1, 60_000)], [(1, 60_000), (2, 512)]]
    trace = requests([0, 1, 2], paths, conversation=[0, 0, 1], think_s=pa.array([None, 60.0, None]))
    simulator = FleetSetup(FleetOptions()).prepare(load(trace))
    run, bounds = simulator.run(simulator.setup.system), Bounds(simulator.runner, simulator.setup.system)
    assert run.cached_tokens[1] > 0 == bounds.ceiling[1]
    assert (bounds.idle(run.layout.params).ttfts_s <= run.times.latency_s).all()

"""The parts of the loop, each against a naive one. They run as plain Python, which checks every index."""

import math
import random
from collections import Counter
from itertools import product

import numpy as np
import pytest

from mrc.fleet.loop.arrivals import Arrivals
from mrc.fleet.loop.holders import Holders
from mrc.fleet.loop.links import READ, WRITE, Links
from mrc.fleet.loop.params import FleetParams, LinkParams, TierParams
from mrc.fleet.loop.runs import OutOfRunsError, RunTables
from mrc.fleet.loop.steps import Steps
from mrc.fleet.loop.timers import Timers
from mrc.options.serving import ARRIVALS, SchedulerOptions
from tests.fleet.cases import LRU, TIMING, fleet_params, random_link, random_traffic, tier
from tests.naive import fleet_tiers
from tests.naive.fleet_parts import Table, sent_times_s

CHAINS, KEYS = 3, 14


def blocks_in_order(tables, table):
    number, blocks = tables.runs[1 + table]["newer"], []
    while number != 1 + table:
        run = tables.runs[number]
        blocks += [((run["chain"], key), run["value"]) for key in reversed(range(run["start"], run["stop"]))]
        number = run["newer"]
    return blocks


@pytest.mark.parametrize("seed", range(12))
def test_tables_of_runs_equal_tables_of_blocks(seed):
    # With room for one run a block, those that are freed must be used again.
    rng, tables, naive = random.Random(seed), RunTables.empty(2, CHAINS, 2 * CHAINS * KEYS), [Table(), Table()]
    for _ in range(200):
        table, span = rng.randrange(2), (rng.randrange(CHAINS), *sorted(rng.choices(range(KEYS + 1), k=2)))
        assignment = "assign", *span, rng.choice([1, 2]), rng.choice([0, 2, 2, 3])
        overwriting, trimming = ("overwrite", *span, rng.choice([1, 2])), ("trim", rng.randrange(CHAINS * KEYS))
        name, *arguments = rng.choices([assignment, overwriting, trimming], [5, 4, 1])[0]
        getattr(tables, name)(table, *arguments)
        getattr(naive[table], name)(*arguments)
        values = naive[table].values
        assert (blocks_in_order(tables, table), tables.blocks[table]) == (list(values.items()), len(values))
        for key in range(KEYS):
            value, stop = tables.at(table, span[0], key, KEYS)
            assert {values.get((span[0], later), 0) for later in range(key, stop)} == {value}


def test_a_prompt_that_is_computed_in_chunks_takes_few_runs():
    tables = RunTables.empty(1, 1, 3)
    tables.push(0, 0, 0, 100, 2)
    for stop in range(10, 101, 10):
        tables.overwrite(0, 0, 0, stop, 1)
    assert tables.at(0, 0, 0, 200) == (1, 100)
    tables.assign(0, 0, 40, 60, 1, 2)
    with pytest.raises(OutOfRunsError):
        tables.assign(0, 0, 10, 20, 1, 2)


@pytest.mark.parametrize("seed", range(8))
def test_holders_count_each_block_once(seed):
    rng = random.Random(seed)
    case, runner = random_traffic(rng)
    keys = [[use.key for use in step.uses] for step in case.naive_steps()]
    holders, held = Holders.empty(Steps.of(runner.workload, runner.workload.time_us), 2), [{}, {}]
    for _ in range(300):
        step = rng.randrange(len(keys))
        rank, blocks = step % 2, 0 if step in held[step % 2] else rng.randint(0, len(keys[step]))
        assert holders.lacking(rank, step, blocks) == len(set(keys[step][:blocks]).difference(*held[rank].values()))
        holders.hold(rank, step, blocks)
        if held[rank].pop(step, None) is None:
            held[rank][step] = keys[step][:blocks]
        assert holders.blocks.tolist() == [len(set().union(*prompts.values())) for prompts in held]


@pytest.mark.parametrize("count", [1, 2, 5, 8, 13])
def test_timers_go_off_in_order_of_time_and_then_of_number(count):
    rng, timers, due_s = random.Random(count), Timers.stopped(count), [math.inf] * count
    for _ in range(400):
        timer = rng.randrange(count)
        due_s[timer] = rng.choice([math.inf, *range(5)])
        timers.set(timer, due_s[timer])
        assert timers.first_s() == min(due_s)
        if rng.random() < 0.3:
            first = due_s.index(min(due_s))
            assert timers.pop() == (first, due_s[first])
            due_s[first] = math.inf


@pytest.mark.parametrize(("rule", "clients", "seed"), [*product(ARRIVALS, [None, 1, 3, 99], range(3))])
def test_requests_are_sent_when_the_rules_say(rule, clients, seed):
    rng = random.Random(f"{rule} {clients} {seed}")
    case, runner = random_traffic(rng)
    workload, load, count = runner.workload, rng.choice([1, 4]), len(case.rows)
    rows = [
        row | {"follows": follows, "think_s": None if math.isnan(think_s) else think_s, "took_s": rng.choice([0, 1, 9])}
        for row, follows, think_s in zip(case.rows, workload.follows, workload.think_s, strict=True)
    ]
    params = fleet_params([tier(1)], scheduling=SchedulerOptions(arrivals=rule, clients=clients))
    timers, sent_s = Timers.stopped(count), {}
    arrivals = Arrivals.of(params, workload, workload.time_us / 1e6 / load, load, 0, timers)
    for _ in range(arrivals.clients):
        arrivals.start_group(0.0, 0.0)
    while timers.first_s() < math.inf:
        number, now_s = timers.pop()
        if number in sent_s:
            arrivals.end(number, now_s, now_s)
        else:
            sent_s[number] = now_s
            timers.set(number, now_s + rows[number]["took_s"])
    assert [sent_s[number] for number in range(count)] == sent_times_s(rows, rule, clients, load)


@pytest.mark.parametrize("seed", range(10))
def test_routes_over_shared_links_equal_the_naive_ones(seed):
    rng, routes, now_s = random.Random(seed), [(0,), (1, 0), (2, 1, 0)], 0.0
    wires = tuple(random_link(rng, sharing_ranks) for sharing_ranks in (1, 2, 3))
    links = Links.of(FleetParams(3, tuple(TierParams(LRU, 1, route) for route in routes), wires, TIMING), 1.0)
    naive = fleet_tiers.Links(wires)
    for _ in range(150):
        now_s += rng.choice([0, 2**-4, 4])
        at, rank, direction = rng.randrange(3), rng.randrange(3), rng.choice([READ, WRITE])
        size, follows = (rng.choice([1, 5]), rng.choice([1, 4, 10])), rng.random() < 0.5
        way = routes[at], rank, "read" if direction == READ else "write"
        assert links.backlog_s(at, rank, direction, now_s) == naive.backlog_s(*way, now_s)
        read_s = max(naive.ends_s(*way[:2], "read", *size, True, now_s).values()) + wires[at].latency_s
        assert links.quote_s(at, rank, *size, now_s) == read_s - now_s
        with np.errstate(over="ignore"):
            done_s = links.send(at, rank, direction, *size, follows, now_s)
        assert done_s == naive.send(*way, *size, direction == READ and not follows, now_s)


@pytest.mark.parametrize("seed", range(10))
def test_a_link_equals_a_timeline_of_its_transfers(seed):
    rng, link = random.Random(seed), LinkParams(8, 8, 2, transfer_bytes=4, latency_s=0.25)
    links, busy, now_s, free_s = (
        Links.of(FleetParams(1, (tier(1),), (link,), TIMING), window_s=5.0),
        Counter(),
        0.0,
        0.0,
    )
    links.state["is_counting"] = True
    for _ in range(40):
        now_s += rng.choice([0, 1, 4, 16])
        size_bytes, follows = rng.choice([1, 4, 9, 60 + seed]), rng.random() < 0.5
        transfers = -(-size_bytes // 4)
        start_s = max(now_s, free_s)
        free_s = start_s + transfers * 0.5 + (0 if follows else 1.5)
        busy.update(tick // 10 for tick in range(round(2 * start_s), round(2 * free_s)))
        with np.errstate(over="ignore"):
            assert links.send(0, 0, READ, 1, size_bytes, follows, now_s) == free_s + 0.25
        assert links.lanes[0]["peak_busy_s"] == max(busy.values()) / 2

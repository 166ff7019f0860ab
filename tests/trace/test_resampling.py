import numpy as np
import pyarrow as pa
import pytest

import mrc
from mrc.ingest import load
from mrc.trace.resampling import Resampler
from tests.traffic import conversations, requests, unshared


def draws(table, numbers, count, warmup_rows=0):
    resampler = Resampler(load(table), np.asarray(numbers))
    return [resampler.draw(np.random.default_rng(seed), warmup_rows) for seed in range(count)]


def test_the_load_varies_as_between_two_draws_of_poisson_traffic():
    counts = [len(trace) for trace, _ in draws(unshared(np.arange(400.0), 64), range(400), 300)]
    assert np.mean(counts) == pytest.approx(400, rel=0.02) and np.var(counts) == pytest.approx(2 * 400, rel=0.2)


def test_a_burst_and_the_warm_up_keep_their_place():
    times_s = np.sort(np.append(np.linspace(0, 36_000, 300), 20_000 + np.arange(700) / 100))
    for trace, warmup_rows in draws(unshared(times_s, 64), range(1000), 5, warmup_rows=100):
        drawn_s = trace.numbers("time_s", float)
        assert (np.diff(drawn_s) >= 0).all() and (drawn_s[0], drawn_s[-1]) == (0, 36_000)
        assert 0.6 < np.mean((drawn_s >= 20_000) & (drawn_s < 20_007)) < 0.8
        assert drawn_s[warmup_rows - 1] < times_s[100] <= drawn_s[warmup_rows]


def ceiling(trace):
    return mrc.analyze(trace, policy="lru", sizes="100%").summary["ceiling_hit_ratio"]


def test_a_copy_shares_what_conversations_share_and_nothing_of_its_own():
    own = conversations(300, 3, 1.0)
    common = requests(np.arange(300.0), [[(number % 3, 4096), (10 + number, 4096)] for number in range(300)])
    for table, numbers in (own, own["conversation"]), (common, range(300)):
        ((trace, _),) = draws(table, numbers, 1)
        assert ceiling(trace) == pytest.approx(ceiling(table), abs=0.01)


def test_requests_that_name_no_conversation_name_none_in_a_draw():
    table, numbers = unshared(np.arange(200.0), 64), np.arange(200) // 4
    partly = table.append_column("conversation", pa.array(numbers, mask=numbers % 2 == 0))
    ((plain, _),), ((mixed, _),) = draws(table, numbers, 1), draws(partly, numbers, 1)
    assert not plain.has("conversation") and 0.3 < mixed.table["conversation"].null_count / len(mixed) < 0.7

"""The effects that the generators exist to show."""

import numpy as np

import mrc
from mrc.generators.fitting.lru_stats import LruStats
from tests.generators.made import recipe


def test_a_ttl_shorter_than_the_pauses_collapses_the_hit_rate_as_traffic_returns():
    trace = mrc.synth("chat", duration="12h", set={"arrivals.on_off": {"on": "30m", "off": "30m"}})
    lru = LruStats(trace)
    time_s, runs = lru.time_s, lru.runs
    returns_s = time_s[1:][np.diff(time_s) > 600]
    since_return_s = time_s - np.append(-np.inf, returns_s)[np.searchsorted(returns_s, time_s, "right")]

    def ratio(ttl_s, is_scored):
        hits = is_scored[runs.step] & (time_s[runs.step] - time_s[runs.previous_step] < ttl_s)
        return 64 * runs.length[hits].sum() / lru.blocks.input_tokens[is_scored].sum()

    returning, settled = since_return_s < 20, since_return_s > 600
    assert len(returns_s) >= 5
    assert ratio(300, returning) < 0.3 < 0.75 < ratio(300, settled)
    assert ratio(86400, returning) > 0.85


def test_a_flood_hurts_lru_more_than_s3fifo():
    calm = recipe("1h", arrivals={"rate": 0.5}, tenants=100, tenant_zipf=0.3, system_tokens=3200, reply_tokens=0)
    flood = {"name": "flood", "arrivals": {"rate": 2, "start": "20m"}, "message_tokens": 6400, "reply_tokens": 0}
    flooded = calm | {"workload": [*calm["workload"], flood]}
    before, after = (
        {row["policy"]: row["hits"] for row in mrc.analyze(mrc.synth(each), policy="lru,s3fifo", sizes=8000)["curves"]}
        for each in (calm, flooded)
    )
    # The flood itself never hits, so the hits are those of the steady traffic.
    assert after["lru"] < 0.6 * before["lru"]
    assert after["s3fifo"] > 0.9 * before["s3fifo"]

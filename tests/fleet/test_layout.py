"""Attention ranks, nodes that only prefill, and weights that do not fit."""

import pytest

from mrc import MrcError
from tests.traffic import requests, simulated, unshared

REFUSED = [
    ({"attention_dp": 8}, r"1\.03 TiB, with the copies of 8 attention ranks.*lower --attention-dp"),
    ({"prefill_nodes": 1, "prefill_gpus": 1}, r"nodes that prefill.*1 x h100\. Raise --prefill-gpus"),
    ({"prefill_nodes": 1, "prefill_attention_dp": 3}, "--prefill-attention-dp 3 must divide --prefill-gpus"),
    ({"prefill_gpus": 4}, "needs --prefill-nodes"),
    ({"nodes": 40_000, "attention_dp": 2}, "80,000 attention ranks"),
]


@pytest.mark.parametrize(("options", "message"), REFUSED)
def test_an_impossible_layout_is_refused(options, message):
    with pytest.raises(MrcError, match=message):
        simulated(requests([0.0, 1.0], [[(0, 640)], [(0, 1280)]]), **options)


def test_round_robin_takes_each_node_in_turn_whatever_its_ranks():
    result = simulated(unshared(range(6), 640), nodes=3, attention_dp=2)
    assert result.requests["node"].to_list() == [0, 1, 2] * 2


@pytest.mark.parametrize("options", [{"draft_tokens": 4}, {"gpus": 1, "tier": "dram=1TiB"}])
def test_no_error_is_claimed_for_what_no_measured_fleet_used(options):
    trace = unshared(range(6), 2000)
    assert (
        simulated(trace).expected_error["is_measured"] and not simulated(trace, **options).expected_error["is_measured"]
    )

"""Layouts that cannot exist are refused, in the words of the flags that gave them."""

import pytest

from mrc import MrcError
from tests.traffic import requests, simulated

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

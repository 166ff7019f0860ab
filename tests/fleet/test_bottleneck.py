"""What `simulate` names as nearest to its limit."""

import numpy as np
import pyarrow as pa
import pytest

from mrc.report.simulation import describe
from tests.traffic import by_name, conversations, simulated, unshared

TIMES_S = np.arange(200) * 1.0


@pytest.mark.parametrize(("input_tokens", "output_tokens", "kind"), [(8192, 2, "prefill"), (64, 1000, "decode")])
def test_the_gpus_bind_at_their_longer_work_and_by_the_share_that_elastic_cost_pays(input_tokens, output_tokens, kind):
    result = simulated(unshared(TIMES_S, input_tokens, output_tokens=output_tokens), nodes=2)
    gpus = result["cost_parts"][0]
    use = pytest.approx(gpus["elastic_usd"] / gpus["provisioned_usd"])
    unknown = dict.fromkeys(("gpu_role", "busiest_link", "raised_ttft_p99_s"))
    assert result.bottleneck == {"kind": kind, "use": use, "gpu_use": use, **unknown}


@pytest.mark.parametrize(
    ("given", "raised", "kind"),
    [
        ({"max_batch": 2}, {"max_batch": 8}, "max-batch"),
        ({"kv_tokens": 4096}, {"kv_tokens": 16_384}, "kv-room"),
        ({"kv_tokens": 4096, "prefill_nodes": 1}, {"kv_tokens": 16_384, "prefill_nodes": 1}, "kv-room"),
        ({"kv_tokens": 4096, "max_batch": 60_000}, {"kv_tokens": 16_384}, "kv-room"),
        ({"kv_tokens": 3200, "max_batch": 2}, {"kv_tokens": 12_800, "max_batch": 8}, "max-batch-and-kv-room"),
        ({"tier": "hbm=1280MiB"}, {"tier": "hbm=5GiB"}, "kv-room"),
    ],
)
def test_a_limit_that_makes_requests_queue_is_named(given, raised, kind):
    trace = unshared(TIMES_S, 1024, output_tokens=500)
    result = simulated(trace, **given)
    assert result.overloaded and result.bottleneck["kind"] == kind
    assert result.bottleneck["raised_ttft_p99_s"] == pytest.approx(simulated(trace, **raised).ttft_p99_s)
    assert describe(result).opening.startswith("Overloaded. The bottleneck is the ")


def test_gpus_that_are_too_few_are_not_blamed_on_a_limit():
    result = simulated(unshared(TIMES_S / 10, 16_384, output_tokens=50))
    assert result.overloaded and result.bottleneck["kind"] == "prefill" and result.bottleneck["use"] > 0.9


def test_with_two_roles_each_is_held_to_its_own_nodes():
    trace = unshared(TIMES_S, 8192, output_tokens=1000)
    few, many = (simulated(trace, nodes=1, prefill_nodes=count).bottleneck for count in (1, 8))
    assert (few["kind"], few["gpu_role"], many["kind"], many["gpu_role"]) == ("prefill", "prefill", "decode", "decode")
    result = simulated(trace, nodes=1, prefill_nodes=1)
    assert few["use"] == pytest.approx(result.node_time_s["prefill_s"] / result.duration_s)


def test_a_slow_link_binds_before_the_gpus(tmp_path):
    (system := tmp_path / "slow.toml").write_text(
        "[[tier]]\nname = 'dram'\ncapacity = '1GiB'\n"
        "[[tier]]\nname = 'nvme'\ncapacity = '9TB'\nread_gb_s = 0.5\nwrite_gb_s = 0.5"
    )
    result = simulated(conversations(40, 4), system=system, write="write-through", kv_tokens=20_000)
    uses, found = by_name(result["links"], "mean_use"), result.bottleneck
    assert (found["kind"], found["busiest_link"], found["use"]) == ("link", "nvme", max(uses.values()))
    assert found["use"] > max(0.8, found["gpu_use"])


def test_without_a_duration_there_is_none():
    assert simulated(pa.table({"input_tokens": [900, 900]})).bottleneck is None

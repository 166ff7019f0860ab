"""The three prices, and the bill by tenant and class."""

import numpy as np
import pyarrow as pa
import pytest

import mrc
from mrc.report.simulation import describe
from tests.traffic import by_name, conversations, picker, random_fleet, requests, simulated, unshared

BLOCK = {"block_size": 512}
EVICTING = {"kv_tokens": 20_000, **BLOCK}


def labelled_turns(count=12, tenants=3):
    trace = conversations(count, 4)
    numbers = trace["conversation"].to_numpy()
    trace = trace.append_column("tenant", pa.array([f"t{number % tenants}" if number else None for number in numbers]))
    return trace.append_column("class", pa.array(np.where(numbers % 2, "chat", "batch")))


def paid_usd(result):
    return {kind: price * result.tokens[kind] / 1e6 for kind, price in result.prices.items()}


def parts_usd(result):
    return by_name(result["cost_parts"], "provisioned_usd", "part")


@pytest.mark.parametrize("seed", range(24))
def test_prices_times_tokens_give_the_bill_and_so_do_tenants_and_classes(seed, tmp_path):
    pick, system = picker(seed), tmp_path / "fleet.toml"
    system.write_text(pick("", "[ownership]\nusd_per_gpu = 30000"))
    options = random_fleet(pick) | pick({}, {"timeout": "1s", "retries": 1}) | {"warmup": pick(0, 10)}
    tiers = pick([], ["dram=100GB"], ["dram=5GB", "nvme=20GB"], ["object=1TB"])
    result = simulated(trace := labelled_turns(), system=system, tier=tiers, **options, **BLOCK)
    assert sum(paid_usd(result).values()) == pytest.approx(result.usd, rel=1e-12)
    assert min(result.prices.values()) >= 0 and result.tokens["cached_input"] == result.hits
    assert result.usd / sum(result.tokens.values()) * 1e6 == pytest.approx(result.usd_per_mtok)
    for column in ("tenant", "class"):
        owed, rows = {}, result[f"by_{column}"]
        for name, row in zip(trace[column].to_pylist(), result.requests.to_dicts(), strict=True):
            tokens = row["hit_tokens"], row["input_tokens"] - row["hit_tokens"], row["output_tokens"]
            if row["scored"]:
                usd = np.dot(tokens, list(result.prices.values())) / 1e6
                owed[name] = owed.get(name, 0) + usd * (row["status"] == "served")
        assert by_name(rows, "usd") == pytest.approx(owed)
        assert [row["usd"] for row in rows] == pytest.approx(sorted(owed.values(), reverse=True))
        sums = [sum(row[key] for row in rows) for key in ("usd", "usd_per_month", "share", "requests")]
        assert sums == pytest.approx([result.usd, result.usd_per_month, 1, len(trace) - options["warmup"]])


def test_gpus_are_shared_by_work_and_caches_are_paid_by_cached_input():
    result = simulated(conversations(12, 4), tier="dram=1TiB", nodes=2, **EVICTING)
    paid, parts, time_s = paid_usd(result), parts_usd(result), result.node_time_s
    decode_share = time_s["decode_s"] / (time_s["decode_s"] + time_s["prefill_s"])
    assert paid["output"] == pytest.approx(parts["gpu_rental"] * decode_share)
    assert parts["memory"] < paid["cached_input"] < parts["memory"] + 0.2 * paid["input"]


def test_a_cached_prefix_pays_for_the_attention_to_it():
    def prices(prefix_tokens):
        trace = requests([0, 100], [[(0, prefix_tokens)], [(0, prefix_tokens + 1024)]], 0)
        result = simulated(trace, warmup=1, **BLOCK)
        return result.node_time_s["prefill_s"], paid_usd(result)["input"] / result.usd

    alone_s = simulated(unshared([0], 1024, output_tokens=0), **BLOCK).node_time_s["prefill_s"]
    for prefix_tokens in (1024, 102_400):
        prefill_s, input_share = prices(prefix_tokens)
        assert input_share == pytest.approx(alone_s / prefill_s) and input_share < 1


def test_nodes_that_only_decode_are_paid_by_output():
    result = simulated(conversations(12, 4), nodes=3, prefill_nodes=1, prefill_gpus=4, **BLOCK)
    assert paid_usd(result)["output"] == pytest.approx(parts_usd(result)["gpu_rental"] * 24 / 28)


def test_weights_outside_hbm_are_no_cost_of_the_cache():
    trace = requests([0, 100], [[(0, 1024)], [(0, 1536)]], 10)
    result = simulated(trace, gpus=1, tier="dram=100GB", **BLOCK)
    assert 0 < paid_usd(result)["cached_input"] < parts_usd(result)["memory"] / 2 + 0.01 * result.usd
    dear = simulated(trace, gpus=1, tier="dram=100GB,usd_per_gb_month=1000", **BLOCK)
    assert 0.1 < paid_usd(dear)["cached_input"] / parts_usd(dear)["memory"] < 0.5


@pytest.mark.parametrize("options", [{}, {"prefill_nodes": 1}, {"untimed": True}])
@pytest.mark.parametrize(
    ("trace", "warmup", "absent"),
    [
        (unshared([0, 5, 9], 1024, output_tokens=9), 0, {"cached_input"}),
        (unshared([0, 5, 9], 1024, output_tokens=0), 0, {"cached_input", "output"}),
        (requests([0, 5, 9], [[(0, 1024)]] * 3, 0), 1, {"input", "output"}),
    ],
)
def test_a_kind_without_tokens_leaves_its_costs_to_the_others(trace, warmup, absent, options):
    result = simulated(trace, tier="dram=1TiB", warmup=warmup, **options, **BLOCK)
    assert {kind for kind, price in result.prices.items() if price == 0} == absent
    assert sum(paid_usd(result).values()) == pytest.approx(result.usd)


def test_without_a_bill_tokens_are_still_split():
    result = simulated(labelled_turns().drop_columns("time_s"), **BLOCK)
    assert set(result.prices.values()) == {None} == {row["usd"] for row in result["by_tenant"]}
    assert sum(row["cached_input_tokens"] for row in result["by_tenant"]) == result.hits > 0
    assert not any("Prices" in answer for answer in describe(result).answers)


def test_the_report_shows_the_dearest_tenants_and_sums_the_rest(run, tmp_path):
    mrc.convert(trace := labelled_turns(40, tenants=40), output=tmp_path / "trace.parquet")
    flags = ["--no-tipping", "--block-size", 512, "--html", tmp_path / "report.html"]
    text = run("simulate", tmp_path / "trace.parquet", *flags).stdout
    for page in (text, (tmp_path / "report.html").read_text()):
        assert all(part in page for part in ("Prices per million", "(28 other tenants)", "Bill by class"))
    table = next(table for table in describe(simulated(trace, **BLOCK)).tables if table.title == "Bill by tenant")
    assert (len(table.cells), len(table.whole), table.cells[-1][1]) == (13, 40, str(28 * 4))

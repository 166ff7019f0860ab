"""Bytes and dollars on traces small enough to price on paper."""

import pyarrow as pa
import pytest

import mrc
from mrc import MrcError

KV_BYTES, NODE_USD_PER_S, MONTH_S = 327_680, 8 * 2.95 / 3600, 730 * 3600
BLOCK_BYTES = 64 * KV_BYTES


def requests(*chains, tokens=6400):
    """One request every 100 seconds, each the whole of its chain."""
    columns = {"time_s": [100.0 * index for index in range(len(chains))], "input_tokens": [tokens] * len(chains)}
    paths = [[{"chain": chain, "tokens": tokens}] for chain in chains]
    return pa.table(columns | {"output_tokens": [100] * len(chains), "path": paths})


def row_of(trace, size, **options):
    return mrc.analyze(trace, policy="lru", sizes=size, **options)["curves"][0]


def test_a_row_adds_up():
    result = mrc.analyze(requests(0, 0, 1), policy="lru", sizes=50)
    (row,), timing = result["curves"], result.assumptions["timing_s"]
    assert (row["hits"], row["total"], row["capacity_bytes"]) == (3200, 19200, 50 * BLOCK_BYTES)
    assert (row["read_bytes"], row["written_bytes"]) == (3200 * KV_BYTES, 100 * BLOCK_BYTES)
    assert row["miss_bytes_per_token"] == 16000 * KV_BYTES / 300
    prefill_s = 16000 * timing["token_s"] + (3 * 6400**2 - 3200**2) / 2 * timing["pair_s"]
    assert row["prefill_usd"] == pytest.approx(prefill_s * NODE_USD_PER_S)
    assert row["waiting_usd"] == pytest.approx(3200 * KV_BYTES / 400e9 * NODE_USD_PER_S, rel=0.01)
    assert row["rent_usd"] == pytest.approx(50 * BLOCK_BYTES / 1e9 * 1.46 * 200 / MONTH_S)
    assert row["usd"] == pytest.approx(sum(row[f"{part}_usd"] for part in ("prefill", "decode", "waiting", "rent")))
    assert row["usd_per_mtok"] == pytest.approx(row["usd"] / 19500e-6)
    assert row["usd_per_output_mtok"] == pytest.approx(row["usd"] / 300e-6)
    assert row["usd_saved"] == pytest.approx(result.summary["no_cache"]["usd"] - row["usd"])


def test_the_warm_up_is_neither_priced_nor_rented():
    whole, later = (row_of(requests(0, 1, 2, 3, 4), 10, warmup=warmup) for warmup in (0, 2))
    assert later["rent_usd"] == pytest.approx(whole["rent_usd"] / 2)
    assert later["prefill_usd"] == pytest.approx(whole["prefill_usd"] * 3 / 5)


def test_a_backing_tier_serves_what_was_seen_before_and_is_paid_for():
    recomputed, fetched = (row_of(requests(0, 1, 0), 100, backing=backing) for backing in (None, "object"))
    assert (recomputed["hits"], fetched["hits"], fetched["backing_read_bytes"]) == (0, 0, 6400 * KV_BYTES)
    assert fetched["prefill_usd"] == pytest.approx(recomputed["prefill_usd"] * 2 / 3)
    assert fetched["fees_usd"] == pytest.approx((100 * 0.0004 + 200 * 0.005) / 1000)
    assert fetched["rent_usd"] - recomputed["rent_usd"] == pytest.approx(
        200 * BLOCK_BYTES / 1e9 * 0.023 * 200 / MONTH_S
    )


def test_writing_beyond_a_drives_endurance_costs_more_drives():
    worn, spared = (row_of(requests(0, 1, 2), size, tier="nvme") for size in (100, "100TB"))
    assert worn["rent_usd"] + worn["wear_usd"] == pytest.approx(300 * BLOCK_BYTES / 1e9 * 0.08 * 86400 / MONTH_S)
    assert spared["wear_usd"] == 0


def test_gpu_memory_holds_every_copy_and_other_tiers_one():
    hbm, dram = (row_of(requests(0, 0), "9GiB", model="deepseek-v3", gpu="h200", tier=tier) for tier in ("hbm", "dram"))
    assert (hbm["capacity"], dram["capacity"]) == (9 * 2**30 // (8 * 64 * 70_272), 9 * 2**30 // (64 * 70_272))


def test_without_times_rent_is_null_until_a_rate_is_given():
    untimed = requests(0, 0, 1).drop_columns("time_s")
    row = row_of(untimed, 50)
    assert (row["rent_usd"], row["usd_per_mtok"], row["prefill_usd"] > 0) == (None, None, True)
    assert row_of(untimed, 50, rate=0.01) == row_of(requests(0, 0, 1), 50)
    with pytest.raises(MrcError, match="--ttl cannot be applied"):
        row_of(untimed, 50, ttl="5m")


def test_objects_get_bytes_time_and_fees_from_the_same_tiers():
    table = pa.table({"time_s": [0, 1, 2, 10], "key": [1, 2, 1, 3], "size_bytes": [10**9, 2 * 10**9] * 2})
    row = row_of(table, "3GB", backing="object")
    assert (row["hits"], row["hit_bytes"], row["miss_bytes"], row["byte_miss_ratio"]) == (1, 10**9, 5 * 10**9, 5 / 6)
    assert row["miss_time_s"] == pytest.approx(3 * 0.1 + 5 / 3.2)
    assert row["fees_usd"] == pytest.approx(3 * 0.0004 / 1000)
    assert row["rent_usd"] == pytest.approx((3 * 1.46 + 5 * 0.023) * 10 / MONTH_S)


def test_prefill_has_attentions_quadratic_term():
    short, middle, long = (mrc.cost(context=tokens).prefill_usd_per_mtok for tokens in (1000, 51_000, 101_000))
    assert long - middle == pytest.approx(middle - short)
    assert long > 1.3 * short


def test_a_tier_breaks_even_when_its_rent_equals_the_prefill_saved():
    result = mrc.cost(context=8192)
    dram = next(tier for tier in result["tiers"] if tier["name"] == "dram")
    rent_usd = 8192 * KV_BYTES / 1e9 * 1.46 * dram["break_even_s"] / MONTH_S
    assert rent_usd == pytest.approx((result.prefill_s - dram["fetch_s"]) * NODE_USD_PER_S)


def test_weights_that_do_not_fit_are_warned_of():
    assert "do not fit" in mrc.cost(model="llama-3.1-405b").warnings[0]

"""The room that an engine leaves for KV, and the copies that it keeps in each tier."""

import json
import subprocess
import sys
from itertools import pairwise

import pytest

import mrc
from mrc import MrcError
from mrc.catalog import Catalog
from mrc.options.serving import ENGINES, NodeOptions
from mrc.pricing.node import Node
from tests.conftest import ROOT
from tests.traffic import by_name, simulated, unshared

GIB = 2**30
TRACE = unshared([0, 1], 640)
SYSTEM = 'gpu = "h200"\nengine = "sglang"\nkv_tokens = 64000\n'


@pytest.mark.parametrize(
    ("options", "logged_tokens"),
    [
        ({"model": "llama-3.1-8b", "gpu": "rtx-4090", "gpus": 1}, 41_408),
        ({"model": "llama-3.1-70b", "gpus": 4}, 461_376),
        ({"model": "qwen3-32b", "gpus": 2}, 298_000),
        ({"model": "qwen3-32b", "gpus": 2, "engine": "sglang"}, 321_856),
        ({"model": "qwen3-235b-a22b", "weight_bits": 8, "gpus": 4}, 178_880),
        ({"model": "qwen3-235b-a22b", "weight_bits": 8, "gpus": 4, "engine": "sglang", "memory_share": 0.93}, 367_404),
    ],
)
def test_the_room_is_near_what_engines_logged(options, logged_tokens):
    assert mrc.cost(**options).hbm_kv_tokens == pytest.approx(logged_tokens, rel=0.15)


def test_every_measured_fleet_has_room(shared):
    done = subprocess.run([sys.executable, ROOT / "scripts/check_room.py", shared / "data"], capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("engine", ENGINES)
def test_the_parts_add_up_and_give_the_tokens(engine, run):
    result = json.loads(run("cost", "--model", "qwen3-235b-a22b", "--engine", engine, "--json").stdout)
    room, parts = result["room"], ("reserved", "weight", "activation", "runtime", "kv")
    assert sum(room[f"{part}_bytes"] for part in parts) == room["memory_bytes"]
    assert room["memory_bytes"] == pytest.approx(8 * 81_559 * 2**20, rel=1e-4)
    assert room["weight_bytes"] == sum(result["weight_parts"].values())
    assert result["hbm_kv_tokens"] == room["kv_bytes"] // (2 * result["kv_bytes_per_token"])
    assert f"{room['kv_bytes'] / GIB:,.2f}" in run("cost", "--model", "qwen3-235b-a22b", "--engine", engine).stdout


def test_each_engine_takes_its_share_of_something_else():
    rooms = {engine: mrc.cost(engine=engine, memory_share="75%").room for engine in ENGINES}
    vllm, sglang, trtllm = rooms.values()
    assert vllm["reserved_bytes"] == pytest.approx(vllm["memory_bytes"] / 4)
    assert sglang["kv_bytes"] + sglang["weight_bytes"] == pytest.approx(3 * sglang["reserved_bytes"])
    assert trtllm["kv_bytes"] == pytest.approx(3 * trtllm["reserved_bytes"])


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    "node", [{"model": "kimi-k2", "gpu": "h200"}, {"model": "deepseek-v3", "gpu": "b200", "gpus": 4}]
)
def test_a_model_that_nearly_fills_the_gpus_runs_with_a_higher_share(node, engine):
    result = simulated(TRACE, engine=engine, **node)
    assert result["warning_codes"].count("memory-share-raised") == 1
    assert result.assumptions["hbm_kv_tokens"] > 64_000
    with pytest.raises(MrcError, match="do not fit"):
        simulated(TRACE, engine=engine, memory_share=0.85, **node)


@pytest.mark.parametrize("engine", ENGINES)
def test_larger_weights_never_leave_more_room(engine):
    rooms = [mrc.cost(gpus=1, engine=engine, weight_bits=bits / 4).hbm_kv_tokens for bits in range(24, 41)]
    # A raised share is rounded up to a thousandth, which is 261 tokens.
    assert all(later <= earlier + 261 for earlier, later in pairwise(rooms))
    assert rooms[0] > 0 == rooms[-1]


@pytest.mark.parametrize(
    ("options", "copies"),
    [
        ({"model": "llama-3.1-70b", "engine": "sglang"}, [1, 1, 1, 1, 1]),
        ({"model": "qwen3-235b-a22b"}, [2, 2, 2, 2, 1]),
        ({"model": "qwen3-235b-a22b", "engine": "sglang"}, [2, 2, 2, 2, 2]),
        ({"model": "deepseek-v3"}, [8, 8, 1, 1, 1]),
        ({"model": "deepseek-v3", "gpus": 16}, [16, 16, 2, 2, 1]),
        ({"model": "deepseek-v3", "gpu": "gb200"}, [8, 8, 2, 2, 1]),
        ({"model": "deepseek-v3", "gpu": "mi300x"}, [8, 8, 8, 1, 1]),
        ({"model": "deepseek-v3", "engine": "sglang"}, [8, 8, 8, 1, 1]),
        ({"model": "deepseek-v3", "engine": "trtllm"}, [8, 8, 8, 8, 8]),
    ],
)
def test_the_copies_in_each_tier(options, copies):
    catalog = Catalog()
    node = Node.choose(catalog, NodeOptions(**options))
    tiers = map(catalog.tier, ("hbm", "peer", "dram", "nvme", "pool"))
    for tier, expected in zip(tiers, copies, strict=True):
        in_groups = sum(group.total_bytes for group in node.cache_groups(tier))
        assert node.kv_bytes_per_token(tier) == in_groups == expected * node.model.kv_bytes_per_token


def test_recurrent_state_is_split_and_not_copied():
    catalog = Catalog()
    node = Node.choose(catalog, NodeOptions(model="qwen3.5-35b-a3b"))
    sizes = {group.kind: group.total_bytes for group in node.cache_groups(catalog.tier("dram"))}
    assert sizes == {"full": 4 * 20_480, "state": 64_389_120}


def test_copies_take_room_in_a_fleet_and_in_one_cache_of_a_named_engine():
    node = {"model": "deepseek-v3", "gpu": "h200", "block_size": 64}
    one_copy = 2**40 // (64 * 70_272)
    for engine, blocks in {None: one_copy, "sglang": one_copy // 8}.items():
        assert by_name(simulated(TRACE, engine=engine, tier="dram=1TiB", **node)["tiers"], "capacity")["dram"] == blocks
    node["model"], one_copy = "qwen3-235b-a22b", 2**40 // (64 * 192_512)
    for engine, blocks in {None: one_copy, "vllm": one_copy // 2}.items():
        assert mrc.analyze(TRACE, policy="lru", sizes="1TiB", engine=engine, **node)["curves"][0]["capacity"] == blocks


def hbm_blocks(**options):
    return simulated(TRACE, block_size=64, **options)["tiers"][0]["capacity"]


def test_a_logged_capacity_takes_the_place_of_the_estimate(tmp_path):
    assert hbm_blocks() == mrc.cost().hbm_kv_tokens // 64
    # By the estimate, these weights do not fit.
    too_large = {"model": "deepseek-v3", "gpus": 4, "kv_tokens": 6400}
    assert (hbm_blocks(**too_large), mrc.cost(**too_large).hbm_kv_tokens, mrc.cost(**too_large).warnings) == (
        100,
        6400,
        [],
    )
    assert hbm_blocks(system="pcie-swap", tier="hbm,pinned=1", kv_tokens=6400) == 99

    (system := tmp_path / "ours.toml").write_text(SYSTEM)
    assert hbm_blocks(system=system, gpus=8, gpu="H200") == 1000
    assert hbm_blocks(system=system, gpus=4, kv_tokens="1,280") == 20
    assert hbm_blocks(system=system, tier="hbm=20") == 20
    assert mrc.cost(system=system).assumptions["engine"] == "sglang"


@pytest.mark.parametrize(
    ("command", "options", "reason"),
    [
        (mrc.simulate, {"engine": "sglnag"}, "Did you mean 'sglang'"),
        (mrc.simulate, {"kv_tokens": 0}, "--kv-tokens must be a whole number"),
        (mrc.simulate, {"memory_share": 0}, "--memory-share must be at least"),
        (mrc.simulate, {"kv_tokens": 6400, "tier": "hbm=1GB"}, "Give one"),
        (mrc.simulate, {"system": "ours.toml", "gpus": 4}, "does not hold with another --gpus"),
        (mrc.plan, {"kv_tokens": 6400, "gpu": "h100,h200"}, "the GPU that logged it"),
        (mrc.plan, {"current": "ours.toml", "gpu": "b200"}, "the GPU that logged it"),
    ],
)
def test_a_room_that_makes_no_sense_is_refused(command, options, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ours.toml").write_text(SYSTEM)
    with pytest.raises(MrcError, match=reason):
        command(TRACE, **options)


def test_a_trace_of_experts_refuses_a_capacity_for_kv():
    with pytest.raises(MrcError, match="--kv-tokens sizes a cache of KV"):
        mrc.analyze(ROOT / "traces/granite-routing.parquet", kv_tokens=6400)

"""Through vLLM's own offloading manager."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from mrc.ingest import load
from mrc.policies.spec import PolicySpec
from mrc.replay.runner import Cell, Runner
from mrc.replay.scoring import Rules
from scripts import replay_vllm
from tests.policies.scenes import agents_and_chat

HAS_VLLM = find_spec("vllm") is not None
NEEDS_VLLM = pytest.mark.skipif(not HAS_VLLM, reason="needs vLLM 0.35 or 0.36: see docs/vllm-plugin.md")


def script(*arguments):
    return subprocess.run([sys.executable, replay_vllm.__file__, *map(str, arguments)], capture_output=True, text=True)


@NEEDS_VLLM
@pytest.mark.parametrize("capacity_blocks", [30, 300, 900])
@pytest.mark.parametrize(
    ("policy", "hints", "own"),
    [
        ("lru", "none", "lru"),
        ("arc", "none", "vllm-arc"),
        *(("hazard", hints, own) for hints, (_, own) in replay_vllm.HINTS.items()),
    ],
)
def test_mrc_predicts_the_hits_of_every_request(policy, hints, own, capacity_blocks):
    workload, _ = Rules().prepare(agents_and_chat())
    hits, _ = replay_vllm.replay(workload, policy, capacity_blocks, hints)
    assert hits.tolist() == Runner(workload, None, 0).run(Cell(PolicySpec.parse(own), capacity_blocks)).hits.tolist()


@NEEDS_VLLM
def test_the_plugin_beats_lru_on_the_conversation_trace(shared):
    done = script(shared / "data/mooncake/conversation_trace.jsonl", "--sizes", "1638,6553,26214", "--json")
    rows = {(row["policy"], row["capacity"]): row for row in json.loads(done.stdout)}
    assert rows["lru", 6553]["hits"] == 23_155_200
    assert rows["hazard", 6553]["hits"] >= 1.15 * 23_155_200
    assert len(rows) == 9 and all(row["hits"] == row["predicted_hits"] for row in rows.values())


@NEEDS_VLLM
def test_mrc_is_near_behind_a_gpu_cache(shared):
    workload, _ = Rules().prepare(load(shared / "data/mooncake/conversation_trace.jsonl"))
    for row in replay_vllm.compare(workload, ["lru", "hazard"], [6553], gpu_blocks=1000):
        assert abs(row["hits"] - row["predicted_hits"]) < 0.003 * row["total"]


@NEEDS_VLLM
def test_any_policy_can_be_named_by_its_module():
    workload, _ = Rules().prepare(agents_and_chat())
    own, named = replay_vllm.compare(workload, ["lru", "vllm.v1.kv_offload.cpu.policies.lru:LRUCachePolicy"], [300])
    assert named["hits"] == own["hits"] and named["predicted_hits"] is None


@pytest.mark.skipif(HAS_VLLM, reason="vLLM is installed")
def test_the_script_says_that_it_needs_vllm():
    done = script("trace.parquet", "--sizes", 10)
    assert done.returncode == 2 and "No module named 'vllm'" in done.stderr and "Traceback" not in done.stderr

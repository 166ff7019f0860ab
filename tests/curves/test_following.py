import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import mrc
from mrc.errors import MrcError
from mrc.ingest import ReadOptions, load
from mrc.replay.scoring import Rules
from tests.naive import following as naive
from tests.traffic import requests, unshared

AGENTS = {
    "requests": 600,
    "workload": [
        {
            "kind": "conversations",
            "name": "agent",
            "arrivals": {"rate": 0.05},
            "turns": 8,
            "system_tokens": 300,
            "message_tokens": 100,
            "reply_tokens": 40,
            "think": {"p50": "5s", "p90": "20s"},
            "subagents": {"share": 0.3, "count": 2, "turns": 3, "message_tokens": 64, "reply_tokens": 20},
        }
    ],
}


def workload_of(source, **reading):
    return Rules(block_size=16).prepare(load(source, ReadOptions(**reading)))[0]


def hashed_log(tmp_path, prompts, **columns):
    rows = [
        {"timestamp": row, "input_length": 16 * len(ids), "block_size": 16, "hash_ids": ids}
        | {name: values[row] for name, values in columns.items()}
        for row, ids in enumerate(prompts)
    ]
    (path := tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("seed", range(12))
def test_threads_are_found_as_by_the_twin(seed, tmp_path):
    random, prompts = np.random.default_rng(seed), [[0]]
    for _ in range(60):
        base = prompts[-random.integers(1, min(len(prompts), 6) + 1)]
        kept = base[: len(base) if random.random() < 0.6 else random.integers(len(base) + 1)]
        prompts.append(kept + random.integers(4, size=random.integers(not kept, 3)).tolist())
    conversations = random.integers(1 + seed % 3, size=len(prompts)).tolist()
    workload = workload_of(hashed_log(tmp_path, prompts, session_id=conversations))
    assert workload.follows.tolist() == naive.follows(prompts, conversations)


def test_sub_agents_with_one_system_prompt_follow_their_parent(tmp_path):
    parent, first, second = [1, 2], [7, 8, 3], [7, 8, 4]
    prompts = [parent, first, second, [*first, 5], [*second, 5], [*parent, 3], [9], [9, 1]]
    workload = workload_of(hashed_log(tmp_path, prompts, session_id="a" * 8, delay=[None, *[1500] * 7]))
    assert workload.follows.tolist() == [-1, 0, 0, 1, 2, 0, 5, 6]
    assert workload.follows.dtype == np.int32
    np.testing.assert_equal(workload.think_s, [np.nan, *[1.5] * 7])


def test_without_conversations_lineage_is_inferred_and_each_request_is_a_client():
    paths = [[(0, 64)], [(1, 64)], [(0, 128)], [(1, 96)], [(2, 32)]]
    workload = workload_of(requests(range(5), paths, 0))
    assert (workload.follows.tolist(), workload.clients_of.tolist()) == ([-1, -1, 0, 1, -1], [0, 1, 2, 3, 4])
    assert np.isnan(workload.think_s).all()
    partly = workload_of(requests(range(5), paths, 0, conversation=[9, None, 9, None, 0]))
    assert (partly.follows.tolist(), partly.clients_of.tolist()) == ([-1, -1, 0, 1, -1], [0, 1, 0, 2, 3])


def test_a_log_of_lengths_follows_its_conversations(tmp_path):
    rows = ["0,a,100,", "1,b,100,", "2,a,200,0.5", "3,a,40,2", "4,b,5,3", "5,a,90,"]
    (path := tmp_path / "log.csv").write_text("\n".join(["time_s,session,input_tokens,idle", *rows]))
    workload = workload_of(path, column=["think_s=idle"])
    assert workload.follows.tolist() == [-1, -1, 0, 2, 1, 3]
    np.testing.assert_equal(workload.think_s, [np.nan, np.nan, 0.5, 2, 3, np.nan])


@pytest.mark.parametrize("think_s", [-1.0, np.inf])
def test_an_impossible_think_time_is_refused(think_s):
    with pytest.raises(MrcError, match="row 2: think_s is"):
        load(unshared([0, 1], 16, think_s=[0.0, think_s]))


def test_weka_measures_thinking_within_each_thread(tmp_path):
    def call(t, ids, api_time, think_time):
        return {"t": t, "in": 64 * len(ids), "out": 5, "hash_ids": ids, "api_time": api_time, "think_time": think_time}

    agents = [{"t": t, "type": "subagent", "requests": [call(0, [t], 1, 0), call(4, [t, 1], 1, 3)]} for t in (10, 11)]
    later = [call(12, [1, 2], 3, 10), call(20, [1, 2, 3], None, 5), call(30, [1, 2, 3, 4], 1, 15)]
    document = {"id": "x", "block_size": 64, "requests": [call(0, [1], 2, 0), *agents, *later]}
    (path := tmp_path / "a.json").write_text(json.dumps(document))
    workload = workload_of(path)
    assert workload.follows.tolist() == [-1, 0, 0, 0, 1, 2, 3, 6]
    np.testing.assert_equal(workload.think_s, [np.nan, 8, 9, 10, 3, 3, 5, 10])
    assert workload.trace.table["e2e_s"].to_pylist() == [2, 1, 1, 3, 1, 1, None, 1]


def assert_instant_replies_give_the_logged_times(workload):
    time_s, waits = workload.trace.numbers("time_s", np.float64), workload.follows >= 0
    assert waits.mean() > 0.5
    np.testing.assert_allclose((time_s[workload.follows] + workload.think_s)[waits], time_s[waits], atol=1e-5)
    assert (workload.clients_of[workload.follows] == workload.clients_of)[waits].all()


@pytest.mark.parametrize("cut", [{}, {"scale": 2.5}, {"sample": 0.5}, {"concurrency": 3}, {"start": "100s"}])
def test_generated_turns_keep_their_links_through_transforms(cut, tmp_path):
    workload = workload_of(mrc.convert(mrc.synth(AGENTS), tmp_path / "cut.parquet", **cut).output)
    assert_instant_replies_give_the_logged_times(workload)
    classes, names = workload.trace.labels("class")
    is_parent = (classes == names.index("agent")) & (workload.follows >= 0)
    assert (classes[workload.follows[is_parent]] == names.index("agent")).all()


def test_mixed_traces_keep_their_own_links():
    assert_instant_replies_give_the_logged_times(workload_of([mrc.synth(AGENTS), mrc.synth(AGENTS, seed=1)]))


def test_the_time_of_a_turn_that_was_filtered_out_becomes_part_of_the_wait():
    table = mrc.synth(AGENTS).table
    assert_instant_replies_give_the_logged_times(workload_of(table.filter(pc.not_equal(table["turn_id"], 2))))
    links = {"conversation": [0, 0], "turn_id": [0, 2], "parent_turn_id": pa.array([None, 1])}
    thinned = workload_of(requests([0, 50], [[(0, 64)], [(0, 192)]], 0, think_s=[None, 3], e2e_s=[8, 1], **links))
    assert (thinned.follows.tolist(), thinned.think_s[1]) == ([-1, 0], 42)

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import mrc
from mrc.generators.overlay import Rows, openers
from mrc.ingest import load
from mrc.trace import PrefixTrace, Provenance, path_column
from tests.generators.made import frame, hit_ratio, recipe
from tests.naive import overlay as naive


@pytest.mark.parametrize("seed", range(25))
def test_linking_equals_its_naive_twin(seed):
    random = np.random.default_rng(seed)
    count = random.integers(1, 400)
    time_s = np.sort(random.integers(0, random.choice([3, 100, 1000]), count)).astype(float)
    # Prompts that shrink over time leave conversations waiting, which fills the room.
    inputs = random.integers(0, 50, count) + (seed % 2) * np.arange(count)[::-1]
    due_s = time_s + random.integers(0, 20, count)
    contexts, wanted = inputs + random.integers(0, 9, count), inputs - random.integers(1, 9, count)
    rows = Rows(time_s, inputs, contexts, wanted, random.integers(1, 5, count), due_s, due_s + random.choice([5, 999]))
    assert openers(rows).tolist() == naive.openers(rows)


def lengths_only(trace, **columns):
    empty = path_column(np.zeros(len(trace) + 1, int), np.zeros(0, int), np.zeros(0, int))
    table = pl.from_arrow(trace.table.select(["time_s", "input_tokens", "output_tokens"])).with_columns(**columns)
    return PrefixTrace.build(pa.table(table).append_column("path", empty), Provenance(), "lengths")


@pytest.mark.parametrize("preset", ["chat", "agent", "rag"])
def test_the_rows_stay_and_a_recipes_own_lengths_get_most_of_its_hits_back(preset):
    real = mrc.synth(preset, duration="3h", seed=1)
    bare = lengths_only(real, time_s=pl.col("time_s") + 1.7e9)
    overlaid = mrc.synth(preset, like=bare)
    kept = ["time_s", "input_tokens", "output_tokens"]
    assert overlaid.table.select(kept).equals(bare.table.select(kept))
    assert 0.8 < hit_ratio(frame(overlaid)) / hit_ratio(frame(real)) <= 1
    assert overlaid.provenance.estimated
    assert f"it comes from {preset}" in overlaid.provenance.warnings[0]


def test_the_recipe_decides_the_sharing():
    bare = lengths_only(mrc.synth("chat", duration="1h"))
    assert hit_ratio(frame(mrc.synth(recipe(), like=bare))) == 0
    made = frame(mrc.synth(recipe(system_tokens=128, turns=3, think="2m"), like=bare))
    assert made["turn"].max() == 2
    assert made.filter(turn=0)["hit_tokens"].max() == 128
    assert 120 <= made["gap_s"].min() < made["gap_s"].median() < 150
    nonce = {"event": [{"kind": "nonce", "depth_tokens": 64}]}
    assert frame(mrc.synth("chat", like=bare, set=nonce))["hit_tokens"].max() == 64


def test_models_share_nothing():
    real = mrc.synth("chat", duration="20m")
    made = frame(mrc.synth("chat", like=lengths_only(real, model=(pl.int_range(pl.len()) % 2).cast(str))))
    chains = made.select("model", chain=pl.col("path").list.eval(pl.element().struct.field("chain"))).explode("chain")
    assert set(made["model"]) == {"0", "1"}
    assert chains.unique()["chain"].is_unique().all()


def test_objects_have_no_sharing_to_lend():
    with pytest.raises(mrc.MrcError, match="only come from a recipe of conversations"):
        mrc.synth("zipf", like=lengths_only(mrc.synth("chat", requests=100)))


def test_the_azure_log_keeps_its_rows(shared):
    log = shared / "data/azure/AzureLLMInferenceTrace_conv.csv"
    overlaid, kept = mrc.synth(like=log), ["time_s", "input_tokens", "output_tokens"]
    assert overlaid.table.select(kept).equals(load(log).table.select(kept))
    assert frame(overlaid)["turn"].max() > 2

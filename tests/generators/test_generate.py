import numpy as np
import polars as pl
import pytest

import mrc
from mrc.generators.sources import presets
from mrc.trace import Provenance
from tests.generators.made import frame, recipe


def columns(trace):
    """All that a trace means. Chain ids are only names."""
    return frame(trace).drop("path") if trace.kind == "prefix" else pl.from_arrow(trace.table)


TIMED = [name for name in presets() if name not in ("moe", "decode")]


@pytest.mark.parametrize("preset", TIMED)
def test_the_same_seed_gives_the_same_trace_and_another_seed_another(preset, monkeypatch):
    monkeypatch.setattr("mrc.generators.conversations.BATCH_ROWS", 4000)
    first, again, other = (
        mrc.synth(preset, requests=2000, seed=seed, set={"arrivals.lead_in": "10m"}) for seed in (7, 7, 8)
    )
    assert first.table.equals(again.table)
    assert not np.array_equal(first.table["time_s"], other.table["time_s"])
    assert type(first).build(first.table, Provenance(), "checked").table.equals(first.table)


@pytest.mark.parametrize("preset", TIMED)
def test_a_trace_does_not_depend_on_its_batches_or_on_where_it_stops(preset, monkeypatch):
    settings = {"arrivals.lead_in": "10m", "arrivals.rate": 0.3}
    monkeypatch.setattr("mrc.generators.conversations.BATCH_ROWS", 10_000)
    whole = columns(mrc.synth(preset, requests=3000, set=settings))
    for module in ("conversations", "objects"):
        monkeypatch.setattr(f"mrc.generators.{module}.BATCH_ROWS", 500)
    end_s = whole["time_s"][2000]
    assert columns(mrc.synth(preset, requests=2000, set=settings)).equals(whole[:2000])
    assert columns(mrc.synth(preset, duration=end_s, set=settings)).equals(whole.filter(pl.col("time_s") < end_s))


def test_chain_ids_are_dense_and_paths_short():
    _, chains, _ = mrc.synth("chat", requests=50_000, set={"arrivals.lead_in": 0}).paths()
    assert len(chains) < 2.2 * 50_000
    assert chains.max() < 1.2 * len(np.unique(chains))


def test_a_recipe_can_mimic_a_hashed_log():
    assert mrc.synth(recipe()).hash_block_tokens is None
    assert mrc.synth(recipe() | {"hash_block_tokens": 512}).hash_block_tokens == 512


def test_traffic_that_ends_too_soon_is_refused():
    with pytest.raises(mrc.MrcError, match="ends after 5 rows, short of the 6 asked for"):
        mrc.synth(recipe(arrivals={"cohort": {"size": 5}}), requests=6)
    with pytest.raises(mrc.MrcError, match="ends after 0 rows"):
        mrc.synth(recipe(arrivals={"rate": 1, "start": "3h"}))

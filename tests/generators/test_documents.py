import numpy as np
import polars as pl
import pytest

from mrc.generators.documents import Documents, Index
from mrc.generators.rng import Rng
from mrc.options.tables import as_struct
from tests.generators.made import hit_ratio, rows, zipf_exponent


def ranks(queries=50_000, **keys):
    index = Index(as_struct({"tokens": 64} | keys, Documents, ""), Rng.seeded(0), 1)
    return index.ranks(Rng.seeded(1).numbered(np.arange(queries)))


@pytest.mark.parametrize("exponent", [0.7, 1.2])
def test_documents_are_zipf_popular(exponent):
    made = rows(arrivals={"rate": 15}, documents={"count": 2000, "tokens": 64, "zipf": exponent})
    assert zipf_exponent(made["path"].list.first().struct.field("chain")) == pytest.approx(exponent, abs=0.03)


def test_a_prompt_never_repeats_a_document():
    assert (np.sort(ranks(500, count=6, per_request=6, zipf=3)) == np.arange(6)).all()


def test_shuffle_is_the_share_in_random_order():
    drawn = ranks(count=1000, per_request=3, shuffle=0.6)
    assert np.mean((np.diff(drawn) > 0).all(axis=1)) == pytest.approx(0.4 + 0.6 / 6, abs=0.01)


def test_related_documents_go_together():
    drawn = ranks(count=10**6, per_request=2, zipf=0, related=0.7, shuffle=0)
    assert np.mean(np.diff(drawn) == 1) == pytest.approx(0.7, abs=0.01)


def test_the_same_documents_in_another_order_do_not_hit():
    documents = {"count": 5, "per_request": 5, "tokens": 640}
    in_order, shuffled = (rows("20s", documents=documents | {"shuffle": share}) for share in (0, 1))
    assert in_order["hit_tokens"][1:].unique().to_list() == [3200]
    assert shuffled["hit_tokens"].mean() < 1300
    assert (shuffled["input_tokens"] == 3264).all()


def test_turnover_replaces_each_document_once_a_period():
    documents = {"count": 20, "tokens": {"p50": 640, "p90": 900}, "zipf": 0}
    steady, drifting = (rows("10h", documents=documents | keys) for keys in ({}, {"turnover": "1h"}))
    assert (steady["hit_tokens"] == 0).sum() == 20
    assert (drifting["hit_tokens"] == 0).sum() == pytest.approx(20 * 11, abs=3)
    cold_s = drifting.filter(hit_tokens=0)["time_s"].to_numpy()[20:]
    assert np.histogram(cold_s % 3600, 4, (0, 3600))[0].max() < 0.6 * len(cold_s)


def test_a_new_retrieval_loses_the_history():
    made = rows(turns=4, documents={"count": 10**6, "zipf": 0, "tokens": 640, "refresh": 0.3})
    assert (made.filter(pl.col("turn") > 0)["hit_tokens"] <= 640).mean() == pytest.approx(0.3, abs=0.015)
    assert hit_ratio(made.filter(turn=0)) < 0.02

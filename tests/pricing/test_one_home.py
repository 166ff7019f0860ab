"""A new term of the step time, or of the bill, takes one file."""

import ast
import re
import subprocess
import sys

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import mrc
from mrc.catalog import Catalog
from mrc.options.serving import NodeOptions
from mrc.pricing import bill
from mrc.pricing.node import Node
from mrc.pricing.step_time import StepTime
from tests.conftest import ROOT
from tests.traffic import requests

PRICE = re.compile(r"usd_per_(s|hour|gpu|kwh|link_hour|gb_\w+|thousand_\w+)")
TURNS = requests([10.0 * turn for turn in range(12)], [[(turn % 3, 6400)] for turn in range(12)], 100)
OBJECTS = pa.table({"time_s": [0, 1, 2, 10], "key": [1, 2, 1, 3], "size_bytes": [10**9] * 4})


def nodes_outside(names, *homes):
    """Of the modules that mention any of `names`."""
    for path in sorted((ROOT / "mrc").rglob("*.py")):
        module, source = path.relative_to(ROOT / "mrc").as_posix(), path.read_text("utf-8")
        if module not in homes and names.search(source):
            yield from ((module, node) for node in ast.walk(ast.parse(source)))


def name_read(node):
    """Of an attribute, or of a field of a record."""
    return getattr(node.slice, "value", None) if isinstance(node, ast.Subscript) else getattr(node, "attr", None)


def test_only_the_step_time_reads_its_coefficients():
    fields = [field for field in StepTime._fields if field.endswith("_s")]
    names = re.compile("|".join(fields))
    readers = {name for name, node in nodes_outside(names, "pricing/step_time.py") if name_read(node) in fields}
    assert readers == set()


def test_only_the_bill_works_with_prices():
    # The node gives HBM, which has no price, the price of the GPU.
    found = {
        name
        for name, node in nodes_outside(PRICE, "pricing/bill.py", "pricing/node.py")
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div)
        if any(PRICE.fullmatch(str(name_read(part))) for part in ast.walk(node))
    }
    assert found == set()


def totals(folder):
    """What each command says that its input costs."""
    one_lru = {"policy": "lru", "sizes": "2GB"}
    trace, plan = folder / "turns.parquet", mrc.plan(TURNS, ttft_p99=5, nodes=1, vary="nodes", trust=False)
    mrc.convert(TURNS, output=trace)
    mrc.shootout(trace, folder / "results", threads=1, **one_lru)
    analysis, diagnosis = mrc.analyze(TURNS, **one_lru), mrc.diagnose(TURNS, tier="hbm=3GB")
    experts = mrc.analyze(ROOT / "traces/granite-routing.parquet", policy="lru", sizes="25%")
    return {
        "prefix": analysis["curves"][0]["usd"],
        "prefix, by activity": sum(usd for key, usd in analysis["curves"][0].items() if key.endswith("_usd")),
        "streamed": mrc.analyze(trace, stream=True, **one_lru)["curves"][0]["usd_per_mtok"],
        "objects": mrc.analyze(OBJECTS, **one_lru)["curves"][0]["usd"],
        "experts": experts["curves"][0]["usd_per_output_mtok"],
        "provisioned": (simulation := mrc.simulate(TURNS, tipping=False, tier="dram=9GB"))["usd_per_month"],
        "elastic": simulation["elastic_usd_per_mtok"],
        "plan": plan["best"]["usd_per_mtok"],
        "observed": diagnosis["observed"]["usd"],
        "finding": diagnosis["findings"][0]["usd"],
        "cost": mrc.cost()["decode_usd_per_mtok"],
        "shootout": pl.read_parquet(folder / "results/results.parquet")["usd"][0],
    }


def test_a_new_term_reaches_every_command(tmp_path_factory, monkeypatch):
    before, prices, parts = totals(tmp_path_factory.mktemp("before")), bill._gpu_hour_prices, bill._other_parts

    def surcharge(used):
        return {"surcharge": sum(parts(used).values())}

    # Each doubles its side of the bill.
    monkeypatch.setattr(bill, "_gpu_hour_prices", lambda gpu, owned: prices(gpu, owned) | {"licence": gpu.usd_per_hour})
    monkeypatch.setattr(bill, "_other_parts", lambda used: parts(used) | surcharge(used))
    assert min(before.values()) > 0
    assert totals(tmp_path_factory.mktemp("after")) == pytest.approx({key: 2 * usd for key, usd in before.items()})


def test_the_sliders_keep_a_new_term_apart_from_the_prices_that_they_move(monkeypatch):
    catalog, prices = Catalog(), bill._gpu_hour_prices
    node = Node.choose(catalog, NodeOptions())
    monkeypatch.setattr(bill, "_gpu_hour_prices", lambda *given: prices(*given) | {"licence": 0.5})
    used = bill.Bill(node, bill.NodeTime(3600), [bill.TierUsage(catalog.tier("dram"), 3e9)], duration_s=730 * 3600)
    assert used.by_price() == pytest.approx({"gpu_hours": 8, "gb_months": 3, "other_usd": 4})
    assert used.usd_at(2, 0) == pytest.approx(2 * 8 * 2.95 + 4)


def test_the_formula_takes_arrays():
    timing = StepTime(overhead_s=1.0, weights_s=20.0, token_s=3.0, pair_s=0.5, context_s=0.25)
    tokens = np.array([1, 9])
    assert timing.rank_s(1, 1, tokens, 4, 8, 1, tokens).tolist() == [1 + 20 + 2 + 2, 1 + 30 + 2 + 2]


def test_the_calculator_shares_the_formula_without_importing_numba():
    code = "import sys, mrc; mrc.cost(); print('numba' in sys.modules, 'mrc.pricing.step_time' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split() == ["False", "True"]

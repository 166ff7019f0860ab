import base64
import csv
import io
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mrc
from tests.conftest import ROOT


def titles(page):
    return re.findall(r'role="img" aria-label="(.*?)"', page)


def test_the_report_is_one_offline_file_with_the_figures_and_the_numbers(run, tmp_path):
    done = run("analyze", ROOT / "traces/sample.parquet", "--html", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert done.stderr == f"Wrote {tmp_path / 'r.html'}.\n"
    assert titles(page) == [
        "Miss ratio against cache size",
        "Dollars against cache size",
        "Reuse times",
        "TTL against cache size",
        "Hit ratio over time at 256 GiB",
        "Working set against window length",
        "Working set against context length",
    ]
    assert page.count("<figure>") == 7
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:href="|src="|url\()(.{5})', page))
    assert done.stdout.splitlines()[2] in page
    rows = csv.DictReader(io.StringIO(base64.b64decode(re.search(r"text/csv;base64,([^\"]+)", page)[1]).decode()))
    ratios = mrc.analyze(ROOT / "traces/sample.parquet").curves["hit_ratio"].to_list()
    assert [float(row["Hit ratio (%)"]) / 100 for row in rows] == pytest.approx(ratios, rel=1e-12)


@pytest.mark.parametrize(
    ("columns", "options", "figures"),
    [
        ({"key": [7]}, {}, 1),
        ({"key": range(50), "time_s": range(50)}, {"sizes": 5}, 3),
        ({"key": [1, 2, 1], "size_bytes": [4, 9, 5], "time_s": [0, 1, 2]}, {"sizes": "2,10B", "debug": True}, 4),
        ({"input_tokens": [900], "output_tokens": [5]}, {}, 0),
    ],
    ids=["one access", "no reuse", "mixed units", "lengths only"],
)
def test_a_thin_trace_gets_the_figures_that_it_can_fill(tmp_path, columns, options, figures):
    mrc.analyze(pa.table(columns), html=tmp_path / "r.html", **options)
    assert len(titles((tmp_path / "r.html").read_text("utf-8"))) == figures


def test_names_from_a_log_are_shown_as_text(run, tmp_path):
    pq.write_table(pa.table({"key": [1, 1], "tenant": ["<b>bold</b>", "[red]\x07"]}), tmp_path / "t.parquet")
    text = run("analyze", tmp_path / "t.parquet", "--html", tmp_path / "r.html").stdout
    assert "&lt;b&gt;bold" in (tmp_path / "r.html").read_text("utf-8")
    assert r"[red]\x07" in text

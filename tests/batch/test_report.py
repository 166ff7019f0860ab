"""The page, the terminal and the figures for print."""

import csv
import re

import pytest

import mrc
from tests.batch.scenes import keys

HOSTILE = "=<script>$\\x$</script>/../\x1b[2J"


def test_figures_come_at_column_width_with_their_data_and_names_stay_text(out, figures):
    result = mrc.shootout({HOSTILE: keys()}, out, policy="lru,fifo,opt", sizes="10,40", seeds=2, figures=figures)
    names = ["miss-ratio-script-x-script-2j", "miss-reduction", "rank", "worst-case"]
    assert sorted(path.name for path in figures.iterdir()) == [
        f"{n}.{kind}" for n in names for kind in ("csv", "pdf", "svg")
    ]
    pdf = (figures / "miss-reduction.pdf").read_bytes()
    assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == pytest.approx(3.33 * 72)
    assert b"/Type3" not in pdf
    with (figures / f"{names[0]}.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["trace"] for row in rows} == {f"'{HOSTILE}"}
    assert [float(row["miss_ratio"]) for row in rows] == [row["miss_ratio"] for row in result["curves"][:6]]
    page = (out / "report.html").read_text()
    assert page.count("<figure>") == len(names)
    assert "<script>$" not in page
    assert "&lt;script&gt;$" in page


def test_the_terminal_names_the_winner_and_a_log_gets_plain_lines(run, logs, out):
    logs[0] = logs[0].rename(logs[0].with_name("a\x1b[2J.csv"))
    result = run("shootout", *logs, "--policy", "fifo,lru", "--sizes", "10,40", "--out", out)
    assert "lru ranks first, with a mean rank of 1.00 among 2 online policies." in result.stdout
    assert re.findall(r"^\[(\d+)/12\] ", result.stderr, re.MULTILINE) == [str(done) for done in range(13)]
    assert "--policy fifo,lru --sizes 10,40" in (out / "report.html").read_text()
    assert "\x1b" not in result.stdout + result.stderr

"""Results in a notebook."""

import base64
import html
import re
from itertools import pairwise

import polars as pl
import pytest
from matplotlib import pyplot
from matplotlib.axes import Axes

import mrc
from mrc.jit import uncompiled
from mrc.recording.result import RecordResult
from mrc.report.views import report_of
from mrc.results import Result
from tests.report.studies import NAMES, POLICIES, STUDIES, trace


def checked(_):
    with uncompiled():
        return mrc.check_policy("fifo")


OTHERS = {
    "cost": lambda _: mrc.cost(),
    "convert": lambda folder: mrc.convert(trace(), folder / "t.parquet"),
    "trace": lambda _: mrc.synth("zipf", requests=100),
    "written": lambda folder: mrc.synth("chat", folder / "t.parquet", requests=100),
    "checks": checked,
    "record": lambda _: RecordResult(url="u", out="o", key="k", recorded=5, dropped={"full": 1}, warnings=[]),
    "plan without a page": lambda _: mrc.plan(trace(), nodes=1, vary="nodes", trust=False, confidence=0),
    "simulate without a page": lambda _: mrc.simulate(trace(), untimed=True),
    "lengths compared": lambda _: mrc.compare(*[trace().drop_columns("path")] * 2),
}


@pytest.fixture(autouse=True)
def closing_figures():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("name", [*STUDIES, *OTHERS])
def test_a_result_shows_its_headline_table_and_chart_and_has_frames(study, tmp_path, name):
    result = OTHERS[name](tmp_path) if name in OTHERS else study(name)[1]
    shown, report = result._repr_html_(), report_of(result)
    assert pyplot.get_fignums() == [], "the notebook would show the chart twice"
    assert report.page.opening in html.unescape(shown) and re.search(r"<td>[^<]*\d|<td>yes", shown)
    assert base64.b64decode(re.search(r'<img src="data:image/png;base64,(.*?)"', shown)[1]).startswith(b"\x89PNG")
    assert "<script" not in shown and "<style" not in shown and "<b>" + NAMES[0] not in shown

    axes = result.plot()
    assert isinstance(axes, Axes) and axes.has_data() and axes.get_title() == report.charts[0].title
    if isinstance(result, Result):
        rows = [
            name
            for name, value in result.to_dict().items()
            if value and isinstance(value, list) and isinstance(value[0], dict)
        ]
        assert set(rows) <= result.tables.keys()
        assert all(isinstance(table, pl.DataFrame) and len(table) for table in result.tables.values())
        assert all(getattr(result, field).equals(result.tables[field]) for field in rows)


def test_every_kind_of_result_has_a_report():
    from mrc.report.views import _REPORTS

    for name in mrc.__all__:
        getattr(mrc, name)
    kinds, unseen = set(), [Result]
    while unseen:
        kinds |= set(more := [kind for kind in unseen.pop().__subclasses__() if kind.__module__.startswith("mrc.")])
        unseen += more
    lacking = {kind.__name__ for kind in kinds if not {base.__name__ for base in kind.__mro__} & _REPORTS.keys()}
    assert len(kinds) > 10 and lacking == {"FleetResult"}, "only a base class may lack one"


def test_a_plot_has_the_rows_under_their_labels_on_the_given_axes(study):
    result, (left, right) = study("analyze")[1], pyplot.subplots(1, 2)[1]
    assert result.plot("dollars", ax=right) is right and not left.has_data()
    assert [text.get_text().strip() for text in right.get_legend().get_texts()] == [*POLICIES, "no cache"]
    rows = result.curves.filter(policy="bound").sort("capacity")
    assert list(right.lines[2].get_ydata()) == rows["usd_per_mtok"].to_list()
    with pytest.raises(mrc.MrcError, match=r"no chart has 'pie'.*'Miss ratio against cache size'"):
        result.plot("pie")


def test_labels_are_kept_apart_on_narrow_axes_that_are_given(study):
    axes = study("analyze")[1].plot("TTL", ax=pyplot.subplots(figsize=(2, 3))[1])
    boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
    assert 1 < len(boxes) < 7 and not any(left.overlaps(right) for left, right in pairwise(boxes))


def test_tables_hold_each_request_and_those_within_a_field(study):
    tables = study("simulate")[1].tables
    assert (
        len(tables["requests"]) == len(trace()) and tables["requests"]["hit_tokens"].sum() == study("simulate")[1].hits
    )
    assert tables["misses.why"]["count"].sum() == study("simulate")[1].misses["count"]


def test_dir_lists_the_api_and_nothing_else():
    assert dir(mrc) == sorted(mrc.__all__) and {"analyze", "plan", "MrcError"} < set(dir(mrc))

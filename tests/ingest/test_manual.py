"""The manual names all that the code offers, and its sample rows can be read."""

import re

import pytest

from mrc.ingest import FORMATS
from mrc.ingest.fields import ALIASES
from tests.conftest import ROOT
from tests.ingest.logs import read

PAGES = {name: (ROOT / f"docs/{name}.md").read_text(encoding="utf-8") for name in ("formats", "logs")}


def test_every_format_and_field_is_described():
    assert [name for name in (*FORMATS, *ALIASES) if f"`{name}`" not in PAGES["formats"]] == []


@pytest.mark.parametrize("row", re.findall(r'\{"timestamp.*\}', PAGES["logs"]), ids=lambda row: row[28:50])
def test_sample_rows(write, row):
    trace = read(write(row + "\n"))
    assert (len(trace), trace.has("time_s")) == (1, True)

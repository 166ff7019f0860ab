"""The README and the manual: every command parses, every link leads somewhere, and the examples run.

An example runs if its inputs are in the project or made by one before it. Those that would compile further policies or
generate a large trace run only under MRC_TEST_COMPILE_ALL=1.
"""

import re
import shlex
import shutil

import click
import pytest

import mrc
from mrc.cli import main
from tests.conftest import ROOT
from tests.policies.cases import COMPILES_ALL

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    lines = (
        line.removeprefix("python3 scripts/run.py ")
        for block in blocks
        for line in block.replace("\\\n", "").splitlines()
    )
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("mrc ")]


def parsed(words):
    return main.commands[words[0]].make_context(words[0], words[1:], click.Context(main)).params


def is_quick(words, options):
    compiles_policies = options.get("policy") not in (None, (), ("lru,opt",)) or "policy=" in " ".join(words)
    is_large = words[0] == "shootout" or (words[0] == "synth" and "--users" in words)
    return not (compiles_policies or is_large)


@each_page
def test_examples_parse_and_run(page, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("traces", "reports", "policies"):
        shutil.copytree(ROOT / folder, folder)
    shutil.copy("traces/sample.parquet", "trace.parquet")
    (tmp_path / "logs").mkdir()
    mrc.convert("trace.parquet", output="logs/monday.jsonl.gz")
    (tmp_path / "timings.csv").write_text("prompt_tokens,prefill_ms,decode_ms\n512,40,12\n8192,400,13\n")
    for words in commands_in(page):
        options = parsed(words)
        inputs = [
            *options.get("traces", ()),
            *options.get("inputs", ()),
            *(word for word in words if word.startswith("./")),
        ]
        is_at_hand = all(not name.startswith("/") and list(tmp_path.glob(name)) for name in inputs)
        if is_at_hand and (COMPILES_ALL or is_quick(words, options)):
            is_slow = words[0] == "plan" and not COMPILES_ALL
            run(*words, *["--no-trust"] * is_slow)


@each_page
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8"))
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    text = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text] == []

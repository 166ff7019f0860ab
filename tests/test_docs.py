"""The README and the manual: their examples run, what they name exists, and their tables are up to date."""

import re
import shlex
import shutil
from contextlib import nullcontext
from itertools import pairwise

import polars as pl
import pytest

import mrc
from mrc.cli import main
from mrc.jit import uncompiled
from scripts.generate_docs import BLOCKS, refreshed
from tests.conftest import ROOT
from tests.policies.cases import COMPILES_ALL

README = ROOT / "README.md"
PAGES = {page: page.read_text("utf-8") for page in (README, *sorted((ROOT / "docs").glob("*.md")))}
FENCED = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
FLAGS = {
    name: {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    for name, command in main.commands.items()
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    return [text for found, text in FENCED.findall(PAGES[page]) if found == language]


def commands_in(block):
    lines = (line.removeprefix("python3 scripts/run.py ") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("mrc ")]


def code_spans(page):
    return re.findall(r"`([^`]+)`", FENCED.sub("", PAGES[page]))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Every file that an example reads, with so few rows that policies need not be compiled."""
    folder = tmp_path_factory.mktemp("inputs")
    for name in ("traces", "reports"):
        shutil.copytree(ROOT / name, folder / name)
    sample = pl.read_parquet(ROOT / "traces/sample.parquet")
    mrc.convert(sample.filter(pl.col("input_tokens") < 4000).head(100), output=folder / "trace.parquet")
    routing = "traces/granite-routing.parquet"
    # The last 50 tokens, each with 8 experts in 24 layers.
    pl.read_parquet(ROOT / routing).tail(50 * 24 * 8).write_parquet(folder / routing)
    (folder / "logs").mkdir()
    mrc.convert(folder / "trace.parquet", output=folder / "logs/monday.jsonl.gz")
    sample.select("time_s", "input_tokens", "output_tokens").head(50).write_csv(folder / "lengths.csv")
    lengths = pl.read_csv(folder / "lengths.csv")
    lengths.with_columns(ttft_s=0.05 + pl.col("input_tokens") / 15_000).write_csv(folder / "log.csv")
    (folder / "access.csv").write_text("url\n/a\n/b\n/a\n")
    (folder / "timings.csv").write_text("prompt_tokens,prefill_ms,decode_ms\n512,40,12\n8192,400,13\n")
    (folder / "mine.py").write_text(blocks(ROOT / "docs/writing-a-policy.md", "python")[0])
    (folder / "prices.toml").write_text(blocks(ROOT / "docs/catalog.md", "toml")[0])
    return folder


@pytest.fixture
def among_inputs(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "copy"))
    if not COMPILES_ALL:
        monkeypatch.setattr("mrc.generators.fitting.calibrate._MOST_SEEDS", 1)
        monkeypatch.setattr("mrc.generators.fitting.calibrate._ROUNDS", 1)


def run_example(run, words, is_shown):
    """Unless all is compiled, with less work where no page shows the output. Each command's own tests go further."""
    if COMPILES_ALL or (is_shown and words[0] == "plan"):
        return run(*words).stdout
    match words:
        case ["plan", _, *flags]:
            words = ["plan", "logs", *flags, "--no-trust", "--nodes", "2", "--confidence", "50%"]
        case ["analyze", "trace.parquet", "--policy", *_]:
            words = [*words, "--debug"]
        case ["synth", "moe", *_]:
            words = [*words, "--set", "tokens=32"]
    with uncompiled() if words[0] == "check-policy" else nullcontext():
        return run(*words).stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(map(commands_in, blocks(page, "sh")))], ids=lambda page: page.stem
)
def test_commands_run_and_print_what_is_shown(page, run, among_inputs):
    printed, found = "", FENCED.findall(PAGES[page])
    for (language, text), (next_language, _) in pairwise([*found, ("", "")]):
        if language == "sh":
            printed = "".join(run_example(run, words, next_language == "text") for words in commands_in(text))
        elif language == "text":
            assert " ".join(text.split()) in " ".join(printed.split())


def test_the_python_example_runs(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(blocks(ROOT / "docs/results.md", "python")[0], {})
    assert "usd_per_mtok" in capsys.readouterr().out


def test_the_notebook_example_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(blocks(ROOT / "docs/reports.md", "python")[0], names := {})
    assert [line.get_label() for line in names["axes"].lines] == ["today", "bound", "unbounded"]


@each_page
def test_every_flag_in_prose_exists(page):
    for span in code_spans(page):
        first, *rest = span.split()
        if first == "mrc" and rest:
            known = FLAGS[rest[0]]
        elif re.fullmatch(r"\w+\.py", first):
            known = re.findall(r'"(--[\w-]+)"', (ROOT / "scripts" / first).read_text("utf-8"))
        elif first.startswith("--"):
            known = set().union(*FLAGS.values())
        else:
            continue
        assert {word for word in span.split() if word.startswith("--")} <= {*known}, span


def test_every_flag_is_in_the_reference():
    listed = set(re.findall(r"`(--[\w-]+)", PAGES[ROOT / "docs/options.md"]))
    flags = {flag for flags in FLAGS.values() for flag in flags if flag.startswith("--")}
    assert {flag.replace("--no-", "--") for flag in flags} == {flag.replace("--no-", "--") for flag in listed}


def test_every_policy_and_parameter_is_in_the_reference():
    page = PAGES[ROOT / "docs/policies.md"]
    for entry in (*mrc.list_names("policies"), *mrc.list_names("parts")):
        assert f"`{entry['name']}`" in page
        assert [key for key in entry["parameters"] if f"`{key}=" not in page] == []


@each_page
def test_links_and_paths_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", PAGES[page])):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    paths = [span for span in code_spans(page) if re.fullmatch(r"(mrc|tests|scripts)/[\w/.]+", span)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if page != README and f"(docs/{page.name})" not in PAGES[README]] == []


def test_pages_that_the_source_names_exist():
    files = [path for folder in ("mrc", "scripts", "reports") for path in (ROOT / folder).rglob("*")]
    texts = "".join(path.read_text("utf-8") for path in files if path.suffix in (".py", ".toml"))
    assert {ROOT / name for name in re.findall(r"docs/[\w-]+\.md", texts)} <= PAGES.keys()


def test_generated_tables_are_up_to_date():
    assert sorted(re.findall(r"<!-- (\w+) -->", "".join(PAGES.values()))) == sorted(BLOCKS)
    stale = [page.name for page, text in PAGES.items() if refreshed(page) != text]
    assert stale == [], "run: python3 scripts/run.py scripts.generate_docs"

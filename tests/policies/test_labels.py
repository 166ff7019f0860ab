"""Labels for policies."""

import json
import shlex

import pytest

import mrc
from mrc import MrcError
from mrc.api.commands import command_line
from mrc.options.commands import AnalyzeOptions
from mrc.policies.spec import parse_policies
from tests.conftest import ROOT
from tests.policies.test_own_policies import TRACE

AWKWARD = [
    "a, b",
    "small=0.2",
    "<b>",
    "_x",
    "größer 快",
    " x ",
    'say "hi"',
    '"q"',
    "a:=b",
    "{1,2}",
    "a\\b",
    "x.py",
    "a:",
]
SAMPLE = ROOT / "traces/sample.parquet"


def renamed(value, names):
    if isinstance(value, dict):
        is_name = ("policy", "from", "to").__contains__
        return {key: names.get(item, item) if is_name(key) else renamed(item, names) for key, item in value.items()}
    return [renamed(item, names) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("options", [{}, {"sample": "50%"}, {"retain": "10s"}], ids=str)
def test_labels_change_nothing_but_names(options):
    labels = {"bound": "opt", "a, b": "segmented", "today": "lru"}
    plain, labelled = (
        mrc.analyze(SAMPLE, policy=policies, sizes=[1000, 4000], **options).to_dict()
        for policies in (list(labels.values()), labels)
    )
    assert labelled["rules"].pop("labels") == labels
    assert labelled == renamed(plain, {text: label for label, text in labels.items()})
    assert [row["gap_closed"] for row in labelled["curves"] if row["policy"] != "a, b"] == [1, 1, 0, 0]


def test_a_label_stays_text_also_on_the_command_line_of_a_report():
    options = AnalyzeOptions("trace", policy=dict.fromkeys(AWKWARD, "s3fifo:small=0.2"))
    for policies in (options.policy, shlex.split(command_line("analyze", options))[4::2], ",".join(options.policy)):
        found = [(policy.text, policy.written) for policy in parse_policies(policies)]
        assert found == [(label, "s3fifo:small=0.2") for label in AWKWARD]


def test_labels_on_the_command_line(run):
    policies = 'the usual:=LRU,fifo, a=b := s3fifo,small=0.2,"x, y":=opt'
    result = json.loads(run("analyze", SAMPLE, "--policy", policies, "--sizes", 1000, "--json").stdout)
    assert [row["policy"] for row in result["curves"]] == ["the usual", "fifo", "a=b", "x, y"]
    assert result["rules"]["labels"] == {"the usual": "lru", "a=b": "s3fifo:small=0.2", "x, y": "opt"}


def test_a_label_may_name_what_it_stands_for():
    labels = {"LRU": "lru", "Opt": "opt", "second-sight": "lru+second-sight", "lru: ours": "fifo"}
    assert [policy.text for policy in parse_policies(labels)] == list(labels)


def test_a_mapping_to_other_things_gives_its_keys():
    assert [policy.text for policy in parse_policies({"lru": 1, "opt": [2]})] == ["lru", "opt"]


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        ({"lru": "fifo"}, "name of a built-in policy, and stands for fifo"),
        ({" OPT": "belady"}, "name of a built-in"),
        ({"arc": "opt"}, "name of a built-in"),
        ({"lru": "lru+second-sight"}, "name of a built-in"),
        ({"s3fifo:small=0.3": "s3fifo:small=0.2"}, "name of a built-in"),
        ("a:=lru,a:=fifo", "both called 'a'"),
        ({"a": "lru,fifo"}, "must stand for one policy"),
        ({"a": "lru", "b": 3}, "a policy is a name"),
        ({1: "lru"}, "must be text"),
        ({"": "lru"}, "visible text"),
        ({"a\nb": "lru"}, "one line"),
        (r'"a\q":=lru', "backslash"),
    ],
)
def test_refusals(policies, message):
    with pytest.raises(MrcError, match=message):
        mrc.analyze(TRACE, policy=policies, sizes=10)


@pytest.mark.parametrize("given", [{"ours": "lru"}, "ours:=lru"], ids=str)
def test_a_command_of_one_policy_says_where_labels_go(given):
    with pytest.raises(MrcError, match="Labels are for analyze and shootout"):
        mrc.simulate(TRACE, policy=given)

"""Policies that users write."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import mrc
from mrc import MrcError
from mrc.policies.spec import PolicySpec
from tests.conftest import ROOT
from tests.policies.cases import COMPILES_ALL
from tests.policies.scenes import accesses, beside_lru, conversations, talk

GUIDE = (ROOT / "docs/writing-a-policy.md").read_text()
# The guide's first example is LRU, under the name of the built-in class.
SOURCE = re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1]
EVICT, RENEW = "return self.order.pop(cache)", "self.order.renew(key)"
TRACE = accesses(np.random.default_rng(0).zipf(1.3, 500) % 60)


@pytest.fixture
def written(tmp_path):
    def write(old="", new="", name="mine.py"):
        assert old in SOURCE
        (tmp_path / name).write_text(SOURCE.replace(old, new, 1))
        return str(tmp_path / name)

    return write


def line_of(text):
    return SOURCE[: SOURCE.index(text)].count("\n") + 1


def hits(*policies, **options):
    return [row["hits"] for row in mrc.analyze(TRACE, policy=policies, sizes=10, **options)["curves"]]


def test_a_file_runs_compiled_and_an_edit_takes_effect(written):
    lru, fifo = hits("lru", "fifo")
    assert hits(written()) == [lru]
    assert hits(written(RENEW, "pass")) == [fifo] != [lru]


def test_debug_runs_hooks_as_plain_python_in_the_calling_thread(written, capsys):
    looking = f"{RENEW}; import threading; print(threading.current_thread().name, type(self).__name__)"
    assert hits(written(RENEW, looking), debug=True) == hits("lru")
    assert set(capsys.readouterr().out.splitlines()) == {"MainThread Lru"}


def test_a_file_takes_parameters_and_parts(written):
    path = written("def create(cls, setup):", "def create(cls, setup, wait_s=1.0):\n        assert wait_s == 300")
    assert hits(f"{path}:wait_s=5m+second-sight", debug=True) == hits("lru+second-sight", debug=True)


def test_a_file_may_follow_a_plus_or_hold_one(written, tmp_path):
    part = written("order: Queue", "inner: object\n    order: Queue", name="part.py")
    assert [layer.name for layer in PolicySpec.parse(f"fifo+{part}").layers] == ["fifo", part]
    assert [layer.name for layer in PolicySpec.parse(written(name="c++.py")).layers] == [str(tmp_path / "c++.py")]


def test_an_entry_point_is_listed_and_runs(written, tmp_path, monkeypatch):
    written(name="shop_policy.py")
    (info := tmp_path / "shop-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shop\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[mrc.policies]\nshop = shop_policy:Lru\nwhole = shop_policy\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert {"shop", "whole"} <= {row["name"] for row in mrc.list_names("policies")}
    assert hits("shop", "whole", debug=True) == hits("lru") * 2
    del sys.modules["shop_policy"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (RENEW, "self.order.renew(key", "never closed"),
        (RENEW, "self.order.renwe(key)", "Unknown attribute 'renwe'"),
        (RENEW, "self.order.renew(kye)", "'kye' is not defined"),
        (RENEW, "self.order.renew([key, key][0])", "cannot make lists"),
        (RENEW, "self.order = self.order", "'order' cannot change"),
        (EVICT, "self.order.pop(cache)", "must return a value"),
        ("return cls(setup.queue())", "return cls({})", "every field must be"),
        ("return cls(setup.queue())", "return cls(setup.list())", "no attribute 'list'"),
    ],
)
def test_an_error_names_the_users_line(written, old, new, cause):
    with pytest.raises(MrcError, match=rf"mine\.py, line {line_of(old)}: .*{cause}"):
        hits(written(old, new))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("@policy\n", "", "exactly one class with @policy"),
        ("def remove(", "def forget(", "needs a method called 'remove'"),
        ("def hit(self, cache, key)", "def hit(self, key)", r"must take \(self, cache, key\)"),
    ],
)
def test_a_class_that_is_no_policy_is_refused(written, old, new, cause):
    with pytest.raises(MrcError, match=cause):
        hits(written(old, new))


@pytest.mark.parametrize(
    ("old", "new", "check", "problem"),
    [
        (EVICT, "return 0", "within its capacity", "pinned|not in the cache"),
        (EVICT, "return -1", "can evict everything", "finds no victim"),
        (RENEW, "self.order.links[10**6] = 0", "within its capacity", f"line {line_of(RENEW)}: IndexError"),
        (RENEW, f"__import__('random').random() < 0.5 and {RENEW}", "repeats", "two runs differ"),
        (RENEW, f"(key + len(cache.presence)) % 5 and {RENEW}", "first half", "later rows change"),
    ],
)
def test_check_policy_finds_the_fault(run, written, old, new, check, problem):
    result = json.loads(run("check-policy", written(old, new), "--json", status=1).stdout)
    (row,) = (row for row in result["checks"] if check in row["check"])
    assert not result["passed"]
    assert re.search(problem, row["problem"])


@pytest.mark.parametrize("example", sorted(path.name for path in (ROOT / "policies").glob("*.py")))
def test_the_examples_pass_check_policy(run, example, monkeypatch):
    if example != "returning_first.py" and not COMPILES_ALL:
        # Each kind of trace is one more compilation.
        monkeypatch.setattr("mrc.analysis.policy_checks._suits", lambda trial: trial.name == "requests")
    lines = run("check-policy", ROOT / "policies" / example).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["ok"] * 6


@pytest.mark.parametrize("example", ["lru_k.py", "returning_first.py"])
def test_the_examples_beat_lru_in_a_flood(example):
    trace = conversations(talk("chat", 0.1, first_tokens=4000), talk("flood", 0.7, turns=1, message_tokens=4000))
    lru, own = beside_lru(trace, Path(ROOT, "policies", example), 500)
    assert own["hits"] > lru["hits"]

"""Policy classes that are given in Python."""

import re
import shlex
import subprocess
import sys
import traceback
from html import unescape
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numba.core import event

import mrc
from mrc import MrcError
from mrc.jit import uncompiled
from mrc.policies import Queue, Share, helper, policy, variant
from tests.conftest import ROOT
from tests.policies.scenes import conversations, talk
from tests.policies.switched import CLASS, HELPER
from tests.policies.test_own_policies import EVICT, GUIDE, RENEW, SOURCE, TRACE, hits, line_of

SWITCHED = f"""
from typing import NamedTuple
from mrc.policies import Queue, helper, policy

RENEWS = True
{HELPER}{CLASS}"""


@policy
class Mine(NamedTuple):
    entries: Queue
    renews: bool

    @classmethod
    def create(cls, setup, share: Share = 1.0):
        return cls(setup.queue(), share > 0.5)

    def hit(self, cache, key):
        if self.renews:
            self.entries.renew(key)

    def insert(self, cache, key):
        self.entries.push(key)


@policy
class Shut(NamedTuple):
    inner: object
    is_shut: bool

    @classmethod
    def create(cls, setup, inner, shut=True):
        return cls(inner, shut)

    def admit(self, cache, key):
        return not self.is_shut


def defined(source=SWITCHED):
    exec(source, space := {"__name__": "__main__"})
    return space


def compiles(*policies):
    with event.install_recorder("numba:compile") as recorder:
        hits(*policies)
    return bool(recorder.buffer)


def test_a_class_runs_under_its_name_alone_or_in_a_list():
    rows = mrc.analyze(TRACE, policy=["lru", Mine, Mine, "opt"], sizes=10)["curves"]
    assert [row["policy"] for row in rows] == ["lru", "Mine", "opt"]
    assert rows[1]["hits"] == rows[0]["hits"]
    assert mrc.analyze(TRACE, policy=Mine, sizes=10)["curves"] == rows[1:2]


def test_a_variant_gives_parameters_and_parts():
    policies = {
        "Mine:share=0.25": (variant(Mine, share=np.float32(0.25)), "fifo"),
        "Mine+second-sight": (variant(Mine, "second-sight"), "lru+second-sight"),
        "fifo+Shut:shut=false": (variant("fifo", variant(Shut, shut=False)), "fifo"),
        "Shut": (Shut, variant(Mine, Shut)),
    }
    given, alike = zip(*policies.values(), strict=True)
    rows = mrc.analyze(TRACE, policy=given, sizes=10, debug=True)["curves"]
    assert {row["policy"]: [row["hits"]] for row in rows} == dict(
        zip(policies, (hits(each, debug=True) for each in alike), strict=True)
    )
    assert rows[-1]["hits"] == 0


def test_a_changed_constant_helper_or_method_takes_effect_and_only_once_compiles():
    space, (lru, fifo) = defined(), hits("lru", "fifo")
    assert hits(space["Mine"]) == [lru]
    space["RENEWS"] = False
    assert hits(space["Mine"]) == [fifo] != [lru]
    exec("@helper\ndef renews(key):\n    return not RENEWS", space)
    assert hits(space["Mine"]) == [lru]
    exec("def hit(self, cache, key):\n    pass\nMine.hit = hit", space)
    assert hits(space["Mine"]) == [fifo]
    # A variable that is named like an attribute is out of reach.
    assert not compiles(defined(f"\n\n{SWITCHED}\nentries = object()")["Mine"])


def test_an_array_that_is_changed_in_place_or_behind_a_module_takes_effect():
    space = defined(SWITCHED.replace("return RENEWS", "return config.TABLE[0] > 0"))
    space["config"] = config = type(sys)("config")
    config.TABLE = np.ones(1)
    before = hits(space["Mine"])
    config.TABLE[0] = 0
    assert before + hits(space["Mine"]) == hits("lru", "fifo")


def test_a_subclass_in_a_function_keeps_inherited_hooks_and_sees_the_functions_variables():
    def make(admits):
        @helper
        def is_welcome(key):
            return admits

        @policy
        class Choosy(Mine):
            def admit(self, cache, key):
                return is_welcome(key)

        return Choosy

    assert hits({"open": make(True), "shut": make(False)}) == [*hits("lru"), 0]


def test_a_wrong_index_in_a_helper_is_an_error_and_no_crash():
    space = defined(SWITCHED.replace("return RENEWS", "return TABLE[key + 10**9] > 0"))
    space["TABLE"] = np.ones(1)
    with pytest.raises(MrcError, match=r"IndexError.*debug=True"):
        hits(space["Mine"])


def test_a_create_that_returns_nothing_is_named():
    with pytest.raises(MrcError, match=r"line \d+: the create method must return a Mine"):
        hits(defined(SWITCHED.replace("return cls", "cls"))["Mine"])


def test_debug_runs_the_class_itself():
    space = defined(SWITCHED.replace("return RENEWS", "seen.append(key)"))
    space["seen"] = []
    assert hits(space["Mine"], debug=True) == [len(space["seen"])]


def test_the_guides_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mrc.convert(TRACE, output="trace.parquet")
    *before, last = "".join(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)).splitlines()
    with uncompiled():
        result = eval(last, defined("\n".join(before)))
    assert result.curves["policy"].to_list() == ["fifo", "Lru", "Lru+second-sight"]


class Undecorated(Mine):
    pass


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: Undecorated, "Undecorated is no policy. Put @policy"),
        (lambda: Mine(None, True), "not an instance of Mine"),
        (lambda: [Mine, defined()["Mine"]], "both called 'Mine'"),
        (lambda: [Mine, {"Mine": "fifo"}], "both called 'Mine'"),
        (lambda: defined(SWITCHED.replace("Mine", "lru"))["lru"], "would pass for the built-in"),
        (lambda: variant(Mine, shar=1), "policy Mine: .*Did you mean 'share'"),
        (lambda: variant(Mine, share=2), "from 0 to 1"),
        (lambda: variant(Mine, share=np.ones(2)), "share must be a number"),
        (lambda: variant("lru", Mine), r"'lru\+Mine': Mine is a policy, and only parts"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(MrcError, match=message):
        mrc.analyze(TRACE, policy=given(), sizes=10)


def test_plan_refuses_a_class_before_it_reads_anything():
    with pytest.raises(MrcError, match=r"takes no class or label here.*the path of its file"):
        mrc.plan("absent.parquet", policy=["lru", Mine])


def test_fleet_commands_take_a_class():
    trace = conversations(talk("chat", 0.1, first_tokens=4000), talk("flood", 0.7, turns=1, message_tokens=4000))
    options = {"tier": "hbm=500"}
    mine, fifo = (mrc.simulate(trace, policy=each, **options) for each in (variant(Mine, share=0), "fifo"))
    assert (mine["hits"], mine["tiers"][0]["policy"]) == (fifo["hits"], "Mine:share=0")
    diagnosis = mrc.diagnose(trace, policy=Mine, **options)
    assert "<class Mine>" in diagnosis["assumptions"]["simulate_args"]
    assert not re.search(r"<class Mine \d", diagnosis.to_json())
    assert mrc.compare(trace, trace, policy=Shut, **options)["after"]["hit_ratio"] == 0


def test_a_report_says_that_a_class_made_it_and_that_line_runs_nothing_else(run, tmp_path):
    path = ROOT / "traces/sample.parquet"
    mrc.analyze(path, policy={"ours": variant(Shut, shut=True)}, sizes=10, html=tmp_path / "report.html")
    line = re.search(r"mrc analyze .*?report\.html", unescape((tmp_path / "report.html").read_text()))[0]
    assert "--policy 'ours:=<class Shut>:shut=true'" in line
    assert "Save it in a file" in run(*shlex.split(line)[1:], status=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (RENEW, "self.order.renwe(key)", "Unknown attribute 'renwe'"),
        (RENEW, "self.order.renew(plain(key))", "the function 'plain'. Put @helper above it"),
        (RENEW, "self.order.renew(TABLE[key])", "the dict 'TABLE'. Use a number, a tuple or an array"),
        (RENEW, "import os", "unsupported opcode"),
        (RENEW, "self.order.renew(np.nope(key))", "has no attribute 'nope'"),
        ("def create(cls, setup):", "def create(cls, setup, limit: int):", "missing 1 required"),
        (EVICT, "self.order.pop(cache)", "must return a value"),
        ("return cls(setup.queue())", "return cls(setup.list())", "no attribute 'list'"),
    ],
)
def test_an_error_quotes_the_line_of_a_script_and_nothing_of_numba(tmp_path, old, new, cause):
    # The class after it has faults of its own.
    others = f"\nTABLE = {{}}\ndef plain(key): return key\n{SOURCE.replace('Lru', 'Other').replace('return ', '')}"
    (script := tmp_path / "script.py").write_text(SOURCE.replace(old, new) + others)
    exec(compile(script.read_text(), script, "exec"), space := {"__name__": "__main__", "np": np})
    with pytest.raises(
        MrcError, match=rf"script\.py, line {line_of(old)}: .*{cause}.*\n    {re.escape(new)}$"
    ) as caught:
        hits(space["Lru"])
    assert "nopython" not in "".join(traceback.format_exception(caught.value))


USE = """
import mrc, polars
trace = polars.DataFrame({"key": [1, 2, 1, 3, 1]})
print(mrc.analyze(trace, policy=Mine, sizes=2)["curves"][0]["hits"])
"""


def python(*arguments, stdin=None):
    return subprocess.run([sys.executable, *arguments], input=stdin, capture_output=True, text=True, cwd=ROOT)


def test_a_script_takes_effect_in_each_new_process(tmp_path):
    script = Path(tmp_path, "script.py")
    for renews, expected in (("True", "2"), ("False", "1")):
        script.write_text(SWITCHED.replace("True", renews) + USE)
        assert python(script).stdout.split() == [expected]


@pytest.mark.parametrize("way", ["-c", "-i"])
def test_a_class_without_a_file_runs_and_has_its_errors_placed(way):
    # At the prompt, a blank line ends a class.
    source = SWITCHED.replace("\n\n    ", "\n    ") + USE + "RENEWS = {}\n" + USE
    done = python("-c", source, "extra") if way == "-c" else python("-i", stdin=source)
    assert done.stdout.split() == ["2"]
    assert re.search(r"MrcError: <.+>, line \d+: does not compile: compiled code cannot use the dict", done.stderr)
    assert way == "-i" or done.stderr.endswith("\n    return RENEWS\n")

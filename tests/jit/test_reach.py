"""A kernel's key changes with all that its machine code depends on, and with nothing else."""

import sys
from types import ModuleType

import llvmlite
import numba
import numpy as np
import pytest
from numba.core.codegen import CPUCodegen

from mrc.jit.reach import kernel_key
from mrc.jit.structs import image_of

SOURCES = {
    "plain": """
import enum
import numpy as np
LIMIT, BY_ATTRIBUTE, IN_LAMBDA, IN_METHOD, DEFAULT, CLOSED, UNUSED = 10, 20, 30, 40, 50, 60, 70
ROW = np.dtype([("hits", "i8")])
TABLE = np.arange(5000)
class Fate(enum.IntEnum):
    GONE = 80
def read_file():
    return "text"
""",
    "helpers": """
from typing import NamedTuple
from mrc.jit import helper, struct
from plain import CLOSED, DEFAULT, IN_METHOD, LIMIT

@helper # outer
def clipped(value, step=DEFAULT):
    return min(value + step, LIMIT)

def adder(amount):
    return helper(lambda value: value + amount)
add = adder(CLOSED)

class Pair(NamedTuple):
    left: int; right: int

@struct
class Inner(NamedTuple):
    first: int; second: int
    def total(self):
        return self.first + IN_METHOD
    def spare(self):
        return 90

@struct
class Outer(NamedTuple):
    inner: tuple
    def ask(self):
        return self.inner[0].total()
    @classmethod
    def create(cls):
        return cls((Inner(1, 2),))
""",
    "loop": """
import numpy as np
import plain
from helpers import Pair, add, clipped
from plain import IN_LAMBDA, ROW, TABLE, Fate

def run(outer):
    rows = np.zeros(plain.BY_ATTRIBUTE, ROW)
    return clipped(outer.ask()) + add(len(rows)) + (lambda: IN_LAMBDA)() + TABLE[3] + Fate.GONE + Pair(1, 2).left
""",
}


@pytest.fixture
def key_after(monkeypatch):
    def key(old="", new="", path="here"):
        assert old in "".join(SOURCES.values())
        for name, source in SOURCES.items():
            monkeypatch.setitem(sys.modules, name, ModuleType(name))
            exec(compile(source.replace(old, new), f"{path}/{name}.py", "exec"), vars(sys.modules[name]))
        return kernel_key(sys.modules["loop"].run, (image_of(sys.modules["helpers"].Outer.create())[0],), {})

    return key


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((f"{constant},", "1,") for constant in (10, 20, 30, 40, 50, 60)),
        ("= 80", "= 1"),
        ('"i8"', '"i4"'),
        ("arange(5000)", "arange(5000) + (np.arange(5000) == 2500)"),
        ("min(", "max("),
        ("@helper # outer", ""),
        ("self.first +", "self.first -"),
        ("first: int; second: int", "second: int; first: int"),
        ("left: int; right: int", "right: int; left: int"),
        ("Inner(1, 2)", "Inner(1.0, 2)"),
        ("TABLE[3]", "TABLE[4]"),
    ],
)
def test_an_edit_in_reach_changes_the_key(key_after, old, new):
    assert key_after(old, new) not in (key_after(), None)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (", 70", ", 1"),
        ('"text"', '"other"'),
        ("90", "1"),
        ("Inner(1, 2)", "Inner(3, 4)"),
        ("def ", "def  "),
        ("\n", " #\n\n"),
    ],
)
def test_other_edits_and_the_path_do_not(key_after, old, new):
    assert key_after() == key_after(old, new, path="elsewhere")


@pytest.mark.parametrize(
    ("holder", "name", "value"),
    [
        (sys, "version", "4"),
        (numba, "__version__", "9"),
        (llvmlite, "__version__", "9"),
        (np, "__version__", "9"),
        (numba.config, "BOUNDSCHECK", not numba.config.BOUNDSCHECK),
        (CPUCodegen, "_get_host_cpu_name", lambda self: "another"),
    ],
)
def test_the_key_covers_the_tools_and_the_processor(key_after, monkeypatch, holder, name, value):
    before = key_after()
    monkeypatch.setattr(holder, name, value)
    assert key_after() != before


def test_the_key_covers_the_whole_of_a_users_file(key_after, tmp_path):
    key_after()
    loop = sys.modules["loop"]
    loop.__file__ = tmp_path / "loop.py"
    keys = set()
    for text in ("# before", "# after"):
        loop.__file__.write_text(text)
        keys.add(kernel_key(loop.run, (), {}))
    assert len(keys) == 2


def test_nothing_has_a_key_once_its_constant_changes_in_a_running_process(key_after):
    key_after()
    sys.modules["helpers"].LIMIT = 1
    assert kernel_key(sys.modules["loop"].run, (), {}) is None

"""Policies that are defined in the cells of a notebook."""

from tests.notebooks.kernel import shown
from tests.policies.switched import CLASS, HELPER

START = """
from typing import NamedTuple
import mrc, polars
from numba.core import event
from mrc.policies import Queue, helper, policy

trace = polars.DataFrame({"key": [1, 2, 1, 3, 1]})

def acts_as():
    with event.install_recorder("numba:compile") as compiles:
        hits = mrc.analyze(trace, policy=Mine, sizes=2)["curves"][0]["hits"]
    print({2: "lru", 1: "fifo"}[hits], *["compiled"] * bool(compiles.buffer), end="")
"""
RUN = "\nacts_as()"


def test_redefinitions_take_effect_in_this_kernel_and_the_next(tmp_path):
    cells = [
        f"RENEWS = True{RUN}",
        f"RENEWS = False{RUN}",
        HELPER.replace("return", "return not") + RUN,
        CLASS.replace("if renews", "if not renews") + RUN,
        f"# Moved, and as it was at first.\nRENEWS = True{HELPER}{CLASS}{RUN}",
        RUN,
    ]
    found = shown([START, HELPER, CLASS, *cells], tmp_path)[3:]
    assert [text.split()[0] for text in found[:4]] == ["lru", "fifo", "lru", "fifo"]
    assert found[4:] == ["lru", "lru"]
    again = shown([START, HELPER + CLASS, f"RENEWS = False{RUN}", f"RENEWS = True{RUN}"], tmp_path)
    assert again[2:] == ["fifo", "lru"]


def test_an_error_is_the_users_cell_and_line_and_no_more(tmp_path):
    cells = [
        START,
        HELPER.replace("RENEWS", "key.size > 0"),
        CLASS + RUN,
        HELPER + RUN,
        f"RENEWS = True\n{CLASS.replace('.push', '.shove')}",
        RUN,
        'mrc.shootout(trace, "out", policy=Mine, sizes=2)["failures"][0]["cause"]',
        'print(mrc.check_policy(Mine)["checks"][0]["problem"])',
        "def make(setup):\n    return setup.list()",
        CLASS.replace("setup.queue()", "make(setup)") + RUN,
    ]
    _, _, in_helper, undefined, _, in_hook, in_shootout, in_check, _, in_create = shown(cells, tmp_path)
    assert in_helper.startswith("MrcError: Cell In[2], line 3: does not compile: Unknown attribute 'size'")
    assert in_helper.splitlines()[1:] == ["    return key.size > 0"]
    assert (
        undefined == "MrcError: Cell In[4], line 3: does not compile: name 'RENEWS' is not defined\n    return RENEWS"
    )
    for text in (in_hook, in_shootout, in_check):
        assert "Cell In[5], line 16: " in text
        assert "self.entries.shove(key)" in text
        assert len(text) < 300
    assert in_create.startswith("MrcError: Cell In[9], line 2: AttributeError")
    assert in_create.splitlines()[1:] == ["    return setup.list()"]

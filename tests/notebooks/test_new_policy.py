"""The example notebook runs, and finds what its text says."""

import json

import nbformat

from tests.conftest import ROOT
from tests.notebooks.kernel import executed

FINDINGS = """
import json
found = {"checked": checked.to_dict(), "held_out": held_out["curves"], "elsewhere": elsewhere["curves"]}
print(json.dumps(found | {"legend": axes.get_legend_handles_labels()[1], "reused": list(traffic["reused_share"])}))
"""


def hit_ratios(rows, label):
    return [row["hit_ratio"] for row in rows if row["policy"] == label]


def test_the_new_policy_beats_lru_on_the_held_out_log(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/new-policy.ipynb", nbformat.NO_CONVERT)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(FINDINGS))
    *outputs, (printed,) = executed(notebook, tmp_path)
    found = json.loads(printed.text)

    assert found["reused"][0] > 3 * found["reused"][-1]
    assert found["checked"]["passed"]
    ours, lru, opt = (hit_ratios(found["held_out"], label) for label in ("ours", "today", "bound"))
    assert len(ours) == 4
    assert all(least + 0.02 < ratio < most for least, ratio, most in zip(lru, ours, opt, strict=True))
    assert hit_ratios(found["elsewhere"], "ours")[-1] < hit_ratios(found["elsewhere"], "today")[-1]

    shown = [output for of_cell in outputs for output in of_cell]
    assert [output.text for output in shown if output.get("name") == "stderr"] == []
    assert any("image/png" in output.get("data", ()) for output in shown)
    assert {"ours", "today", "bound"} <= {*found["legend"]}

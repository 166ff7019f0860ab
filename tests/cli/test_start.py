import subprocess
import sys

import pytest

from mrc.cli import COMMANDS
from tests.conftest import ROOT

HEAVY = {
    "numpy",
    "numba",
    "llvmlite",
    "polars",
    "pyarrow",
    "scipy",
    "matplotlib",
    "seaborn",
    "pandas",
    "rich",
    "jinja2",
}


def python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout


def test_help_imports_nothing_heavy():
    helps = [["--help"], *([command.name, "--help"] for command in COMMANDS)]
    code = f"import sys; from mrc.cli import main\nfor args in {helps}: main(args, standalone_mode=False)\n"
    *text, modules = python(code + "print(*sys.modules)").splitlines()
    assert sum(line.startswith("Usage:") for line in text) == len(helps)
    assert not HEAVY & set(modules.split())


@pytest.mark.parametrize("first", ["import mrc", "import mrc.cost.node", "from mrc import cost; import mrc"])
def test_cost_is_a_function_and_a_package_in_any_import_order(first):
    calls = "print(mrc.cost().kv_bytes_per_token, mrc.cost(kv_dtype='fp8').kv_bytes_per_token, mrc.cost.node.__name__)"
    assert python(f"{first}; {calls}") == "327680 163840 mrc.cost.node\n"

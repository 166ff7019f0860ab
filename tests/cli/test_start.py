import pkgutil
import subprocess
import sys

import mrc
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


def test_no_package_has_the_name_of_a_command():
    assert not {module.name for module in pkgutil.iter_modules(mrc.__path__)} & set(mrc.__all__)

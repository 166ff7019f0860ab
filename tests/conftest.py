import gc
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from mrc.cli import main

ROOT = Path(__file__).parent.parent

# As in the `mrc` command: idle BLAS threads spin, and imports and compiling make many objects and little garbage.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(200_000)


@pytest.fixture(scope="session")
def shared():
    """The folder of real traces and reference values, which is not part of the project."""
    folder = ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the real traces and reference values in ../shared")
    return folder


@pytest.fixture
def run():
    """Run the command line in this process and check its exit status."""

    def invoke(*args, status=0, stdin=None):
        result = CliRunner().invoke(main, [str(argument) for argument in args], input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke

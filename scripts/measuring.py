"""What the benchmarks share: running a process for its CPU time and peak memory, and printing a table."""

import os
import platform
import subprocess
import sys
import tempfile
from itertools import chain
from pathlib import Path
from typing import NamedTuple

MRC = [sys.executable, "-m", "mrc"]
SHARED_DATA = Path(__file__).resolve().parent.parent.parent / "shared" / "data"

# A child inherits its parent's peak memory, so a fresh, small process starts the command and reports on it.
_LAUNCHER = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[2:]).pid, 0)
with open(sys.argv[1], "w") as report:
    print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=report)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Measured(NamedTuple):
    cpu_s: float
    peak_mib: float
    output: str


def measure(command, repeats=1, folder=None, variables=None):
    """The run of `command` with the least CPU time, user and system, its children included."""
    runs = []
    for _ in range(repeats):
        with tempfile.NamedTemporaryFile("r") as report:
            arguments = [sys.executable, "-c", _LAUNCHER, report.name, *map(str, command)]
            environment = os.environ | (variables or {})
            done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True, check=False)
            if done.returncode:
                sys.exit(f"{' '.join(arguments[4:])} failed:\n{done.stderr}")
            cpu_s, peak = map(float, report.read().split())
        runs.append(Measured(cpu_s, peak / (2**20 if sys.platform == "darwin" else 2**10), done.stdout))
    return min(runs)


def print_table(headings, rows):
    """As Markdown, ready for the docs."""
    for cells in chain([headings, ["---"] * len(headings)], rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print()


def print_machine():
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")

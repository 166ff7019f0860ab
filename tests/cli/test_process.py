"""What only a real process shows: signals, and output that cannot be written."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.conftest import ROOT

MRC = [sys.executable, "-m", "mrc"]
needs_full_disk = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@needs_full_disk
@pytest.mark.parametrize("arguments", [["--help"], ["cost"], ["list", "gpus", "--json"]])
def test_output_to_a_full_disk_gives_a_message(arguments, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*MRC, *arguments], cwd=ROOT, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "Error: cannot write the output: No space left on device.\n")


@needs_full_disk
def test_bad_usage_exits_2_even_if_the_message_cannot_be_written():
    with Path("/dev/full").open("w") as full:
        assert subprocess.run([*MRC, "plan", "x", "--seed", "-1"], cwd=ROOT, stderr=full).returncode == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigterm_leaves_no_scratch_file_and_keeps_the_old_output(tmp_path):
    (output := tmp_path / "trace.parquet").write_text("old")
    with subprocess.Popen([*MRC, "synth", "zipf", "--requests", "2000000000", "-o", output], cwd=ROOT) as process:
        try:
            while process.poll() is None and len(list(tmp_path.iterdir())) == 1:
                time.sleep(0.02)
            process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM
        finally:
            process.kill()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]

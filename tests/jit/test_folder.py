"""The folder of kernels gives back only what was saved, stays small, and never fails a run."""

import errno
import os
from pathlib import Path

import pytest

from mrc.jit import folder

CONTENT = bytes(range(1, 256)) * 64


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("MRC_CACHE_DIR", str(tmp_path))
    return folder.kernel_folder()


def test_a_zeroed_page_and_a_cut_or_swapped_file_are_not_loaded(kept):
    folder.save("a", CONTENT)
    folder.save("b", CONTENT[::-1])
    assert folder.load("a") == CONTENT
    whole = (kept / "a").read_bytes()
    pages = range(0, len(whole), 4096)
    zeroed = [(whole[:start] + bytes(4096) + whole[start + 4096 :])[: len(whole)] for start in pages]
    for damaged in (*zeroed, *(whole[:end] for end in pages), (kept / "b").read_bytes()):
        (kept / "a").write_bytes(damaged)
        assert folder.load("a") is None


def test_the_least_recently_used_go_and_the_folders_of_old_releases_stay(kept, monkeypatch):
    monkeypatch.setattr(folder, "_LIMIT_BYTES", 2.5 * len(CONTENT))
    old = kept.parent / "mrc-kernels-0123"
    old.mkdir()
    for time_s, key in enumerate("abc"):
        folder.save(key, CONTENT)
        os.utime(kept / key, (time_s, time_s))
    folder.load("a")
    folder.save("d", CONTENT)
    assert sorted(path.name for path in kept.iterdir()) == ["a", "c", "d"]
    assert list(kept.parent.glob("mrc-kernels-*")) == [old]


def test_a_full_disk_leaves_nothing_behind(kept, monkeypatch):
    def fill(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    folder.save("a", CONTENT)
    assert not list(kept.iterdir())


def test_a_lock_that_is_never_released_only_delays(kept, monkeypatch):
    monkeypatch.setattr(folder, "_LONGEST_WAIT_S", 0.01)
    with folder.turn_to_compile("a"), folder.turn_to_compile("a"):
        folder.save("a", CONTENT)
    assert folder.load("a") == CONTENT

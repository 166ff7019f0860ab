"""Where compiled kernels are kept: one file for each, named by its key and led by a checksum."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from mrc.errors import MrcError
from mrc.files import atomic_output

_LIMIT_BYTES = 256 << 20
_DISK_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = 32
#: Longer than any kernel takes to compile, so whoever holds a lock this long has been suspended.
_LONGEST_WAIT_S = 60


def _folder() -> Path:
    root = os.environ.get("MRC_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("mrc")
    # Version 0.1 prunes whatever is named mrc-kernels-*.
    return Path(root, "mrc-compiled")


def kernel_folder() -> Path | None:
    """The folder, or None if it cannot be written."""
    with suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=_folder()).close()
        return _folder()
    return None


def _checksum(key: str, content: bytes) -> bytes:
    """It covers the key, so that another kernel's file fails too."""
    return hashlib.sha256(key.encode() + content).digest()


def load(key: str) -> bytes | None:
    """What was saved under `key`, or None if that is absent or damaged."""
    stored = b""
    with suppress(OSError):
        stored = (_folder() / key).read_bytes()
        # Marks it as recently used.
        os.utime(_folder() / key)
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(key, content) else None


def save(key: str, content: bytes) -> None:
    """A full or unwritable disk costs the next run time, and this one nothing."""
    with suppress(OSError, MrcError):
        _drop_least_recently_used()
        with atomic_output(_folder() / key) as scratch:
            scratch.write_bytes(_checksum(key, content) + content)


def _drop_least_recently_used() -> None:
    found = []
    for path in _folder().rglob("*"):
        # Another process may have just dropped it.
        with suppress(OSError):
            found.append((path, path.stat()))
    total_bytes = 0
    for path, status in sorted(found, key=lambda entry: -entry[1].st_mtime):
        total_bytes += max(status.st_size, _DISK_BLOCK_BYTES)
        if total_bytes > _LIMIT_BYTES:
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()


@contextmanager
def turn_to_compile(key: str) -> Iterator[None]:
    """Wait while another process compiles `key`. The lock only saves work, so it is no error to go without."""
    from filelock import FileLock

    with ExitStack() as held:
        if folder := kernel_folder():
            with suppress(OSError, NotImplementedError):
                held.enter_context(FileLock(folder / f"{key}.lock", timeout=_LONGEST_WAIT_S))
        yield

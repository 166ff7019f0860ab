"""The secret that keys the hashes. Whoever lacks it cannot test a guess of a prompt against the records."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from mrc.errors import MrcError

_LEAST_BYTES = 16


def load_key(given: str | None, out: Path) -> tuple[Path, bytes]:
    """Its file and its content. The first recorder makes it."""
    path = Path(given).expanduser() if given else platformdirs.user_config_path("mrc") / "record.key"
    if path.resolve().is_relative_to(out.resolve()):
        raise MrcError(
            f"the key {path} lies in the output {out}, and would be shared with it. Give --key another file."
        )
    try:
        if not path.exists():
            _make(path)
        with path.open("rb") as file:
            key = file.read(4096).strip()
    except OSError as error:
        raise MrcError(f"{path}: cannot keep the key there: {error.strerror}. Give --key another file.") from error
    if len(key) < _LEAST_BYTES:
        raise MrcError(f"{path}: a key needs at least {_LEAST_BYTES} bytes. Name a file that mrc may make.")
    return path, key


def _make(path: Path) -> None:
    """A link never replaces a file, so recorders that start together end with one key."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as scratch, suppress(FileExistsError):
        print(secrets.token_hex(32), file=scratch, flush=True)
        os.fsync(scratch.fileno())
        os.link(scratch.name, path)

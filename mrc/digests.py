"""Fingerprints of values, files and mrc's own code."""

import hashlib
import json
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import msgspec

from mrc.errors import MrcError
from mrc.version import __version__

#: They change no figure. Presets of recipes enter a key as the recipe itself.
_WITHOUT_EFFECT = {"cli", "report", "presets"}


def digest_of(*values: Any) -> str:
    text = json.dumps(msgspec.to_builtins(values, enc_hook=str, str_keys=True), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    """The file is read again only if it has been touched."""
    try:
        status = path.stat()
        return _digest_as_of(path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        raise MrcError(f"{path}: cannot read: {error.strerror}.") from error


@lru_cache(maxsize=1 << 16)
def _digest_as_of(path: Path, *_stamp: int) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@cache
def code_version() -> str:
    """The release, and a hash of the sources and the catalog, since a checkout changes between releases."""
    package = Path(__file__).parent
    named = {
        path.relative_to(package).as_posix(): path for kind in ("py", "toml") for path in package.rglob(f"*.{kind}")
    }
    digests = {name: file_digest(path) for name, path in named.items() if not _WITHOUT_EFFECT & set(name.split("/"))}
    return f"{__version__}+{digest_of(digests)[:12]}"

"""Reading text files, and writing outputs without ever losing a file."""

import math
import os
import secrets
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mrc.errors import MrcError

PathLike = str | os.PathLike[str]

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def decode(data: bytes) -> tuple[str, str]:
    """The text in `data`, and the name of its encoding."""
    from charset_normalizer import from_bytes

    # Logs are not prose, so nothing is sampled and scored as such: the first encoding that fits is taken.
    match = from_bytes(data, 1, 0, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False)[0]
    return str(match), match.encoding


def read_text(path: PathLike) -> str:
    """A small file as any editor saves it, with plain line ends."""
    try:
        text, _ = decode(Path(path).read_bytes())
    except OSError as error:
        raise MrcError(f"{path}: cannot read: {error.strerror}.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: PathLike) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise MrcError(f"{path}: not valid TOML: {error}.") from error


def check_output(output: PathLike, inputs: Iterable[PathLike] = ()) -> Path:
    """Refuse an output that cannot be written or is one of `inputs` under any name. Call it before long work."""
    path = Path(output)
    if path.is_dir():
        raise MrcError(f"{path}: the output is a folder. Give a file name.")
    if not path.parent.is_dir():
        raise MrcError(f"{path}: the folder {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        raise MrcError(f"{path}: the output is not a regular file.")
    for source in map(Path, inputs):
        if path.exists() and source.exists() and path.samefile(source):
            raise MrcError(f"{path}: the output would overwrite the input {source}. Choose another name.")
    return path


@contextmanager
def atomic_output(output: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Yield a scratch path that replaces `output` only if the block ends without an error or interrupt."""
    path = check_output(output, inputs).resolve()
    scratch = path.with_name(f".mrc-{secrets.token_hex(6)}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except OSError as error:
        raise MrcError(f"{output}: cannot write: {error.strerror or error}.") from error
    finally:
        scratch.unlink(missing_ok=True)

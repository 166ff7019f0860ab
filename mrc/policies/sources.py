"""Where a user's code stands: in a file, a notebook's cell or `python -c`. Errors name that place and quote it."""

import ast
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from mrc.errors import MrcError

_INSTALLED = Path(__file__).parent.parent, Path(sysconfig.get_path("stdlib"))


class Source(NamedTuple):
    #: What the user knows it by.
    name: str
    #: Empty if Python did not keep it, as at its prompt before version 3.13.
    text: str


#: By the file name in its code: the sources of classes that came from another process.
received: dict[str, Source] = {}


def source_of(file: str) -> Source:
    if file in received:
        return received[file]
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if cell := shell and shell.compile.format_code_name(file):
        return Source(" ".join(cell), "".join(linecache.getlines(file)))
    if file == "<string>" and sys.argv[0] == "-c":
        return Source(file, sys.orig_argv[-len(sys.argv)])
    with suppress(OSError):
        return Source(file, Path(file).read_text("utf-8-sig", errors="replace"))
    return Source(file, "".join(linecache.getlines(file)))


def definition(code: CodeType) -> ast.FunctionDef | None:
    """A cell or a script may hold other functions of the same name."""
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source_of(code.co_filename).text)):
            if isinstance(node, ast.FunctionDef):
                first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                if first_line == code.co_firstlineno:
                    return node
    return None


def is_users(file: str) -> bool:
    """Whether code is neither Python's, mrc's nor an installed package's."""
    path = Path(file)
    is_installed = {"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, _INSTALLED))
    return not is_installed and not file.startswith("<frozen") and path.suffix != ".pyx"


def at_line(file: str, line: int, cause: str) -> str:
    name, text = source_of(file)
    return "\n    ".join(
        [f"{name}, line {line}: {cause}", *map(str.strip, text.split("\n")[line - 1 : line] * bool(text))]
    )


def at_definition(code: CodeType, cause: str) -> str:
    node = definition(code)
    return at_line(code.co_filename, node.lineno if node else code.co_firstlineno, cause)


def blame(error: BaseException, files: Collection[str], if_no_line: str = "") -> str:
    """`error` at the last line of the user's that it passed through. `files` are theirs wherever they lie."""
    first = next(iter(files))
    if isinstance(error, SyntaxError) and error.filename and error.filename in files:
        return at_line(error.filename, error.lineno or 1, error.msg)
    cause, place = f"{type(error).__name__}: {error}", None
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        # A library's generated code is in <string> too.
        if file in files or (is_users(file) and file != "<string>"):
            place = file, line
    return at_line(*place, cause) if place else f"{source_of(first).name}: {cause}{if_no_line}"


def fault(message: str) -> MrcError:
    """An error that says where it is. A notebook shows the message alone, without the calls that led there."""
    error = MrcError(message)
    vars(error)["_render_traceback_"] = partial(list, [f"MrcError: {message}"])
    return error

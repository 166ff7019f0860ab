"""Trace-driven cache analysis for LLM inference.

Each command is the function of the same name. They load on first use, so importing `mrc` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mrc.errors import MrcError
from mrc.version import __version__

if TYPE_CHECKING:
    from mrc.studies.analyze import analyze
    from mrc.studies.convert import convert

__all__ = ["MrcError", "__version__", "analyze", "convert"]

_HOMES = {
    "analyze": "mrc.studies.analyze",
    "convert": "mrc.studies.convert",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mrc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

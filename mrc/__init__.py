"""Trace-driven cache analysis for LLM inference.

Each command is the function of the same name. They load on first use, so importing `mrc` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mrc.errors import MrcError
from mrc.version import __version__

if TYPE_CHECKING:
    from mrc.api.analyze import analyze
    from mrc.api.bill import bill
    from mrc.api.check_policy import check_policy
    from mrc.api.compare import compare
    from mrc.api.convert import convert
    from mrc.api.cost import cost
    from mrc.api.diagnose import diagnose
    from mrc.api.list_names import list_names
    from mrc.api.plan import plan
    from mrc.api.record import record
    from mrc.api.shootout import shootout
    from mrc.api.simulate import simulate
    from mrc.api.synth import synth

__all__ = [
    "MrcError",
    "__version__",
    "analyze",
    "bill",
    "check_policy",
    "compare",
    "convert",
    "cost",
    "diagnose",
    "list_names",
    "plan",
    "record",
    "shootout",
    "simulate",
    "synth",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mrc' has no attribute {name!r}")
    return getattr(import_module(f"mrc.api.{name}"), name)


def __dir__() -> list[str]:
    return list(__all__)

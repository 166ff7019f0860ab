"""Trace-driven cache analysis for LLM inference.

Each command is the function of the same name. They load on first use, so importing `mrc` costs nothing.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mrc.errors import MrcError
from mrc.version import __version__

if TYPE_CHECKING:
    from mrc.studies.analyze import analyze
    from mrc.studies.check_policy import check_policy
    from mrc.studies.convert import convert
    from mrc.studies.cost import cost
    from mrc.studies.diagnose.study import diagnose
    from mrc.studies.listing import list_names
    from mrc.studies.plan.study import plan
    from mrc.studies.shootout.run import shootout
    from mrc.studies.simulate import simulate
    from mrc.studies.synth import synth

__all__ = [
    "MrcError",
    "__version__",
    "analyze",
    "check_policy",
    "convert",
    "cost",
    "diagnose",
    "list_names",
    "plan",
    "shootout",
    "simulate",
    "synth",
]

_HOMES = {
    "analyze": "mrc.studies.analyze",
    "check_policy": "mrc.studies.check_policy",
    "convert": "mrc.studies.convert",
    "cost": "mrc.studies.cost",
    "diagnose": "mrc.studies.diagnose.study",
    "list_names": "mrc.studies.listing",
    "plan": "mrc.studies.plan.study",
    "shootout": "mrc.studies.shootout.run",
    "simulate": "mrc.studies.simulate",
    "synth": "mrc.studies.synth",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mrc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


class _CommandPackage(ModuleType):
    """Importing `mrc.cost` or `mrc.synth` rebinds a name that is also a command's. So those packages are callable."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        return __getattr__(self.__name__.removeprefix("mrc."))(*args, **options)

"""Trace-driven cache analysis for LLM inference.

Each command is the function of the same name. They load on first use, so importing `mrc` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mrc.errors import MrcError
from mrc.version import __version__

if TYPE_CHECKING:
    from mrc.analysis.analyze import analyze
    from mrc.analysis.calculator import cost
    from mrc.analysis.policy_checks import check_policy
    from mrc.api.convert import convert
    from mrc.api.listing import list_names
    from mrc.api.simulate import simulate
    from mrc.batch.run import shootout
    from mrc.diagnosis.diagnose import diagnose
    from mrc.generators.synthesis import synth
    from mrc.planning.plan import plan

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
    "analyze": "mrc.analysis.analyze",
    "check_policy": "mrc.analysis.policy_checks",
    "convert": "mrc.api.convert",
    "cost": "mrc.analysis.calculator",
    "diagnose": "mrc.diagnosis.diagnose",
    "list_names": "mrc.api.listing",
    "plan": "mrc.planning.plan",
    "shootout": "mrc.batch.run",
    "simulate": "mrc.api.simulate",
    "synth": "mrc.generators.synthesis",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mrc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

"""Generators: a recipe goes in, a trace comes out."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    """Importing this package rebinds `mrc.synth`, which is also the name of a command. So the package is callable."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        return import_module("mrc.studies.synth").synth(*args, **options)


sys.modules[__name__].__class__ = _CallablePackage

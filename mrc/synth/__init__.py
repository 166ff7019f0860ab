"""Generators: a recipe goes in, a trace comes out."""

import sys

from mrc import _CommandPackage

sys.modules[__name__].__class__ = _CommandPackage

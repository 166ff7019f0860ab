"""The names under which synthesis.py imports `like`."""

from mrc.generators.fitting.like import fit_with_warnings as twin_of
from mrc.generators.fitting.like import fittable as imitable
from mrc.generators.fitting.like import has_paths, has_times, with_sharing

__all__ = ["has_paths", "has_times", "imitable", "twin_of", "with_sharing"]

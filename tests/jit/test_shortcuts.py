"""Numba is left as it was for the user's own code."""

import gc

import pytest

from mrc.jit.shortcuts import _SHORTCUTS, compiling_quickly


def hooks():
    return [gc.isenabled(), *(getattr(owner, name) for owner, name, _ in _SHORTCUTS)]


def test_the_shortcuts_are_undone_even_if_a_compile_fails():
    before = hooks()
    with pytest.raises(KeyError), compiling_quickly():
        during = hooks()
        raise KeyError
    assert hooks() == before and all(old != new for old, new in zip(before, during, strict=True))

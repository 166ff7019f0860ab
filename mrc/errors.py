"""The error that bad input or usage raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class MrcError(ValueError):
    """Bad input or usage. The message names the cause; the command line prints it and exits 2."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> MrcError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    names = list(known)
    nearest = get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return MrcError(f"unknown {what} {name!r}.{hint} Known: {', '.join(names) or 'none'}.")

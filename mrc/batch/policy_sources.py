"""A fingerprint of the policies that users wrote."""

import hashlib

from mrc.jit.reach import sources_in_reach
from mrc.policies.spec import PolicySpec


def policy_digest(*policies: str) -> str | None:
    """The source of the files and packages that these name, and of the modules that they draw on. None if none."""
    # A class that was given in Python has the digest of its parcel.
    layers = [layer for text in policies for layer in PolicySpec.parse(text).layers]
    modules = [layer.cls.__module__ for layer in layers if not layer.is_given_in_python]
    sources = [source for module in modules for source in sources_in_reach(module, set())]
    return hashlib.sha256(b"".join(sources)).hexdigest() if sources else None

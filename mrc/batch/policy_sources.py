"""A fingerprint of the policies that users wrote."""

import hashlib

from mrc.jit.reach import sources_in_reach
from mrc.policies.spec import PolicySpec


def policy_digest(*policies: str) -> str | None:
    """The source of the layers that are not built in, and of the modules that they draw on. None if there are none."""
    modules = [layer.cls.__module__ for text in policies for layer in PolicySpec.parse(text).layers]
    sources = [source for module in modules for source in sources_in_reach(module, set())]
    return hashlib.sha256(b"".join(sources)).hexdigest() if sources else None

"""A fingerprint of the policies that users wrote."""

import hashlib
import re

from mrc.jit.reach import sources_in_reach
from mrc.options.policies import CLASS, class_named
from mrc.policies.spec import PolicySpec


def policy_digest(*policies: str) -> str | None:
    """The source of the files and packages that these name, and of the modules that they draw on. None if none."""
    # A class that was given in Python has the digest of its parcel.
    given = [class_named(name) for text in policies for name in re.findall(CLASS, text)]
    modules = [cls.__module__ for text in policies for _, cls, _ in PolicySpec.parse(text).layers if cls not in given]
    sources = [source for module in modules for source in sources_in_reach(module, set())]
    return hashlib.sha256(b"".join(sources)).hexdigest() if sources else None

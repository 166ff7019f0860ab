"""The one door to Numba.

`@kernel` marks a function that Python calls, `@helper` one that only compiled code calls, and `@struct` a NamedTuple
whose methods compiled code may call. All are still plain Python under `uncompiled()`.
"""

from mrc.jit.inlining import helper
from mrc.jit.kernels import inplace_kernel, kernel, uncompiled
from mrc.jit.structs import struct

__all__ = ["helper", "inplace_kernel", "kernel", "struct", "uncompiled"]

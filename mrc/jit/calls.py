"""Calls from compiled code to code that was compiled apart.

A loop that named each policy's type would be compiled again for every mix of policies. Through a table of addresses it
is compiled once, and each policy once.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from numba.core import cgutils

from mrc.jit.bits import compiled_as
from mrc.jit.frozen import frozen
from mrc.jit.kernels import compile_for, is_uncompiled
from mrc.jit.structs import image_of


class Calls:
    """`call(table, i)` runs `function` on the i-th struct added, for as long as this object lives."""

    def __init__(self, function: Callable[[Any], None]) -> None:
        self._function = function
        self._targets: list[Any] = []
        self._kept: list[Any] = []

    def add(self, state: Any) -> None:
        if is_uncompiled():
            self._targets.append(partial(self._function, state))
            return
        state_type, image = image_of(state, frozen)
        self._kept.append((state, image))
        self._targets += [_entry(self._function, state_type)[0], image.ctypes.data]

    @property
    def table(self) -> Any:
        return self._targets if is_uncompiled() else np.array(self._targets, np.int64)


@cache
def _entry(function: Any, state_type: Any) -> tuple[int, Any]:
    """The address of `function` for one type of struct, and the object that keeps its code loaded."""
    compiled = compile_for(function, (state_type,), allocates=False, from_python=False)
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name), compiled


def _call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    table = context.make_array(signature.args[0])(context, builder, args[0]).data
    row = builder.gep(table, [builder.add(args[1], args[1])])
    address, state = builder.load(row), builder.load(builder.gep(row, [cgutils.intp_t(1)]))
    shape = numba.types.none, [numba.types.voidptr]
    callee = builder.inttoptr(address, context.call_conv.get_function_type(*shape).as_pointer())
    status, _ = context.call_conv.call_function(builder, callee, *shape, [builder.inttoptr(state, cgutils.voidptr_t)])
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_status_propagate(builder, status)
    return context.get_dummy_value()


@compiled_as(_call, numba.void)
def call(table: Any, index: int) -> None:
    table[index]()

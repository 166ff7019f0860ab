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
from numba.extending import lower_builtin, type_callable

from mrc.jit.arrays import Array
from mrc.jit.bits import compiled_as
from mrc.jit.kernels import compile_for, is_uncompiled

_WORD_BYTES = 8


class Calls:
    """`call(table, i)` runs `function` on a reference to the i-th state added, for as long as this object lives."""

    def __init__(self, function: Callable[[Any], None]) -> None:
        self._function = function
        self._targets: list[Any] = []
        self._kept: list[Any] = []

    def add(self, state: Any) -> None:
        if is_uncompiled():
            self._targets.append(partial(self._function, state))
            return
        address, size_bytes, seal, _ = _entry(self._function, numba.typeof(state))
        copy = np.zeros(size_bytes // _WORD_BYTES + 1, np.int64)
        seal(state, copy)
        self._kept.append((state, copy))
        self._targets += [address, copy.ctypes.data]

    @property
    def table(self) -> Any:
        return self._targets if is_uncompiled() else np.array(self._targets, np.int64)


@cache
def _entry(function: Any, state_type: Any) -> tuple[int, int, Any, Any]:
    """For one type of state: the function's address, the state's size, its copier, and what keeps the code loaded."""
    compiled = compile_for(function, (numba.types.CPointer(state_type),), allocates=False, from_python=False)
    (result,) = compiled.overloads.values()
    size_bytes = result.target_context.get_abi_sizeof(result.target_context.get_value_type(state_type))
    seal = compile_for(_seal, (state_type, numba.int64[::1]), allocates=False)
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name), size_bytes, seal, compiled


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


def referent(reference: Any) -> Any:
    """The state that a function in a table was called with."""
    return reference


@type_callable(referent)  # type: ignore[untyped-decorator]
def _type_referent(context: Any) -> Any:
    return lambda reference: reference.dtype


@lower_builtin(referent, numba.types.CPointer)  # type: ignore[untyped-decorator]
def _load_machine_form(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(builder.bitcast(args[0], context.get_value_type(signature.return_type).as_pointer()))


def _store_machine_form(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    words = context.make_array(signature.args[0])(context, builder, args[0]).data
    builder.store(args[1], builder.bitcast(words, args[1].type.as_pointer()))
    return context.get_dummy_value()


@compiled_as(_store_machine_form, numba.void)
def _store(words: Array, value: Any) -> None:
    raise TypeError("a value has a machine form only in compiled code")


def _seal(state: Any, words: Array) -> None:
    _store(words, state)

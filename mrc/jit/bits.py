"""Single machine instructions that Numba does not expose, each with its meaning in plain Python, and a hash."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from mrc.jit.inlining import Function, helper

VECTOR_LANES = 16


def compiled_as(generate: Callable[..., Any], returns: Any) -> Callable[[Function], Function]:
    """In compiled code, let the LLVM instructions from `generate` stand for a function."""

    def declare(function: Function) -> Function:
        arity = function.__code__.co_argcount
        typers = {1: lambda a: returns, 2: lambda a, b: returns, 4: lambda a, b, c, d: returns}
        type_callable(function)(lambda context: typers[arity])
        lower_builtin(function, *[numba.types.Any] * arity)(generate)
        return function

    return declare


def _widen(context: Any, builder: Any, signature: Any, args: Any, position: int = 0) -> Any:
    return context.cast(builder, args[position], signature.args[position], numba.int64)


def _element_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [_widen(context, builder, signature, args, 1)])


@compiled_as(_widen, numba.int64)
def as_int(value: Any) -> int:
    """A 64-bit integer. Numba's own `int` keeps a narrow or unsigned type, and compiles callees again for it."""
    return int(value)


@compiled_as(lambda context, builder, signature, args: builder.ctpop(args[0]), numba.int64)
def popcount(word: np.uint64) -> int:
    return int(word).bit_count()


def _highest_bit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.sub(args[0].type(63), builder.ctlz(args[0], cgutils.true_bit))


@compiled_as(_highest_bit, numba.int64)
def highest_bit(word: np.uint64) -> int:
    """The position of the highest set bit in a word that is not zero."""
    return int(word).bit_length() - 1


def _add_to_first(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    dtype = signature.args[0].dtype
    vector = ir.VectorType(context.get_data_type(dtype), VECTOR_LANES)
    zeros = ir.Constant(vector, None)

    def in_every_lane(position: int) -> Any:
        value = context.cast(builder, args[position], signature.args[position], dtype)
        from_first_lane = ir.Constant(ir.VectorType(cgutils.int32_t, VECTOR_LANES), None)
        return builder.shuffle_vector(builder.insert_element(zeros, value, cgutils.int32_t(0)), zeros, from_first_lane)

    is_among_first = builder.icmp_signed("<", ir.Constant(vector, list(range(VECTOR_LANES))), in_every_lane(2))
    address = builder.bitcast(_element_address(context, builder, signature, args), vector.as_pointer())
    added = builder.add(builder.load(address, align=1), builder.select(is_among_first, in_every_lane(3), zeros))
    builder.store(added, address, align=1)
    return context.get_dummy_value()


@compiled_as(_add_to_first, numba.void)
def add_to_first(array: Any, start: int, count: int, amount: int) -> None:
    """Add `amount` to the first `count` of the VECTOR_LANES integers at `start`, which must all exist."""
    array[start : start + count] += amount


def _prefetch(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address = builder.bitcast(_element_address(context, builder, signature, args), cgutils.voidptr_t)
    shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    for_reading, keep_in_all_levels, as_data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
    instruction = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
    builder.call(instruction, [address, for_reading, keep_in_all_levels, as_data])
    return context.get_dummy_value()


@compiled_as(_prefetch, numba.void)
def load_early(array: Any, index: int) -> None:
    """Ask the processor to start loading `array[index]`."""


@helper
def mix(value: Any) -> np.uint64:
    """Scatter the bits of an integer (the SplitMix64 finaliser)."""
    word = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))

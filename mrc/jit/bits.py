"""Single machine instructions that Numba does not expose, and a hash."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload

from mrc.jit.kernels import helper

VECTOR_LANES = 16


def popcount(word: Any) -> int:
    """The number of set bits in a uint64."""
    return int(word).bit_count()


def highest_bit(word: Any) -> int:
    """The position of the highest set bit in a non-zero uint64."""
    return int(word).bit_length() - 1


def prefetch(array: Any, index: Any) -> None:
    """Ask the processor to start loading `array[index]`."""


def add_to_first(array: Any, start: Any, count: Any, amount: Any) -> None:
    """Add `amount` to the first `count` of the VECTOR_LANES integers at `start`, which must all exist."""
    array[start : start + count] += amount


@helper
def mix(value: Any) -> np.uint64:
    """Scatter the bits of an integer (the SplitMix64 finaliser)."""
    word = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


def _popcount(typing_context: Any, word: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])


def _leading_zeros(typing_context: Any, word: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, builder, signature, args: builder.ctlz(args[0], cgutils.true_bit)


def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        instruction = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        for_reading, keep_in_all_levels, as_data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
        builder.call(instruction, [address, for_reading, keep_in_all_levels, as_data])
        return context.get_dummy_value()

    return numba.void(array, numba.int64), generate


def _add_to_first(typing_context: Any, array: Any, start: Any, count: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(array.dtype), VECTOR_LANES)
        zeros = ir.Constant(vector, None)
        all_from_first_lane = ir.Constant(ir.VectorType(cgutils.int32_t, VECTOR_LANES), None)
        counts, amounts = (
            builder.shuffle_vector(builder.insert_element(zeros, value, cgutils.int32_t(0)), zeros, all_from_first_lane)
            for value in args[2:]
        )
        is_among_first = builder.icmp_signed("<", ir.Constant(vector, list(range(VECTOR_LANES))), counts)
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), vector.as_pointer())
        added = builder.add(builder.load(address, align=1), builder.select(is_among_first, amounts, zeros))
        builder.store(added, address, align=1)
        return context.get_dummy_value()

    return numba.void(array, numba.int64, array.dtype, array.dtype), generate


_ctpop, _ctlz, _load_early, _vector_add = map(intrinsic, (_popcount, _leading_zeros, _prefetch, _add_to_first))
_inlined = {"jit_options": {"_nrt": False, "forceinline": True}, "strict": False}
overload(popcount, **_inlined)(lambda word: lambda word: _ctpop(word))
overload(highest_bit, **_inlined)(lambda word: lambda word: 63 - _ctlz(word))
overload(prefetch, **_inlined)(lambda array, index: lambda array, index: _load_early(array, index))
overload(add_to_first, **_inlined)(lambda array, start, count, by: lambda array, start, count, by: _vector_add(array, start, count, by))

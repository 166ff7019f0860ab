"""Single machine instructions that Numba does not expose, and a hash."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload

from mrc.jit.kernels import helper


def popcount(word: Any) -> int:
    """The number of set bits in a uint64."""
    return int(word).bit_count()


def highest_bit(word: Any) -> int:
    """The position of the highest set bit in a non-zero uint64."""
    return int(word).bit_length() - 1


def prefetch(array: Any, index: Any) -> None:
    """Ask the processor to start loading `array[index]`."""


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


_ctpop, _ctlz, _load_early = intrinsic(_popcount), intrinsic(_leading_zeros), intrinsic(_prefetch)
_inlined = {"jit_options": {"_nrt": False, "forceinline": True}, "strict": False}
overload(popcount, **_inlined)(lambda word: lambda word: _ctpop(word))
overload(highest_bit, **_inlined)(lambda word: lambda word: 63 - _ctlz(word))
overload(prefetch, **_inlined)(lambda array, index: lambda array, index: _load_early(array, index))

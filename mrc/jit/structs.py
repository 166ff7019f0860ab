"""Structs in compiled code: a pointer to a flat image of their fields.

Numba's own tuples are passed field by field. With hundreds of nested fields, writing out those calls took most of the
time to compile. An image is laid out in Python, so that nothing has to be compiled to unpack it either.
"""

import functools
import hashlib
import inspect
import struct as packing
from collections.abc import Callable
from typing import Any, TypeVar, overload

import numba
import numpy as np
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    models,
    overload_method,
    register_model,
    unbox,
)

from mrc.jit.inlining import inlining_options

Class = TypeVar("Class", bound=type)

_WORD_BYTES = 8


class StructType(numba.types.Type):  # type: ignore[misc]
    """Each struct has a subclass of its own, on which its methods are declared."""

    def __init__(self, cls: Any, members: tuple[Any, ...]) -> None:
        self.cls, self.members = cls, members
        digest = hashlib.sha256(repr((cls.__module__, cls.__qualname__, members)).encode()).hexdigest()[:16]
        super().__init__(f"{cls.__name__}({digest})")

    @property
    def key(self) -> Any:
        return self.cls, self.members

    def __hash__(self) -> int:
        """The name has a digest of the members, and is far quicker to hash than they are."""
        return hash(self.name)

    def __reduce__(self) -> Any:
        return _struct_type, (self.cls, self.members)


@overload
def struct(cls: Class) -> Class: ...
@overload
def struct(*, inlined: bool) -> Callable[[Class], Class]: ...
def struct(cls: Any = None, *, inlined: bool = True) -> Any:
    """Let compiled code read the fields of the NamedTuple `cls` and call its methods, on the terms of a helper.

    Large methods with many callers compile far sooner if they are not `inlined`, which leaves that to LLVM.
    """
    if cls is None:
        return functools.partial(struct, inlined=inlined)
    # The mark is on the class, so that it goes with it to another process.
    cls._is_inlined = inlined
    return cls


def methods_of(cls: type) -> dict[str, Any]:
    """Those that compiled code may call, inherited ones included."""
    found = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items() if name[:2] != "__"}
    return {
        name: value for name, value in found.items() if inspect.isfunction(value) and value.__module__ != "collections"
    }


@functools.cache
def _family(cls: Any) -> Any:
    family = type(f"{cls.__name__}Type", (StructType,), {})
    register_model(family)(models.OpaqueModel)
    for name, method in methods_of(cls).items():
        options = inlining_options(method) | {"forceinline": cls._is_inlined}
        overload_method(family, name, jit_options=options, strict=False)(_chooser(method))
    return family


def _chooser(method: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(method)(lambda *args, **kwargs: method)


@functools.cache
def _struct_type(cls: type, members: tuple[Any, ...]) -> Any:
    return _family(cls)(cls, members)


def image_of(value: Any, compiled_as: Callable[[type], type] = lambda cls: cls) -> tuple[Any, Any]:
    """A struct's type and its image, which is valid while the struct lives. Methods are those of `compiled_as`."""
    words: list[int] = []
    return _lay_out(value, words, {}, compiled_as), np.array(words, np.uint64)


def is_struct(value: Any) -> bool:
    return hasattr(type(value), "_is_inlined")


def _lay_out(
    value: Any, words: list[int], seen: dict[int, tuple[Any, slice]], compiled_as: Callable[[type], type]
) -> Any:
    """Add the words of `value`, and return its type. A struct that many others hold is looked into once."""
    if id(value) in seen:
        known_type, place = seen[id(value)]
        words += words[place]
        return known_type
    if isinstance(value, np.ndarray):
        words += [value.ctypes.data, *value.shape, *(stride % 2**64 for stride in value.strides)]
        return _array_type(value.dtype, value.ndim, value.flags.c_contiguous, value.flags.writeable)
    if isinstance(value, tuple):
        start = len(words)
        members = tuple(_lay_out(member, words, seen, compiled_as) for member in value)
        if is_struct(value):
            seen[id(value)] = _struct_type(compiled_as(type(value)), members), slice(start, len(words))
            return seen[id(value)][0]
        return numba.types.BaseTuple.from_types(members, type(value))
    if value is None:
        return numba.types.none
    if isinstance(value, float | np.floating):
        words += packing.unpack("Q", packing.pack("d", value))
        return numba.float64
    if isinstance(value, int | np.integer | np.bool_):
        words.append(int(value) % 2**64)
        if isinstance(value, bool | np.bool_):
            return numba.boolean
        return numba.uint64 if isinstance(value, np.uint64) or value >= 2**63 else numba.int64
    raise TypeError(f"compiled code cannot hold a field of type {type(value).__name__}. Use arrays and numbers")


@functools.cache
def _array_type(dtype: np.dtype[Any], dimensions: int, is_contiguous: bool, is_writable: bool) -> Any:
    return numba.types.Array(
        numba.from_dtype(dtype), dimensions, "C" if is_contiguous else "A", readonly=not is_writable
    )


@functools.cache
def _word_count(member: Any) -> int:
    if isinstance(member, numba.types.Array):
        return 1 + 2 * int(member.ndim)
    if isinstance(member, StructType | numba.types.BaseTuple):
        return sum(map(_word_count, member.members if isinstance(member, StructType) else member))
    return int(member != numba.types.none)


@infer_getattr
class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = StructType

    def generic_resolve(self, struct_type: StructType, name: str) -> Any:
        return struct_type.members[struct_type.cls._fields.index(name)] if name in struct_type.cls._fields else None


@lower_getattr_generic(StructType)  # type: ignore[untyped-decorator]
def _field(context: Any, builder: Any, struct_type: StructType, image: Any, name: str) -> Any:
    position = struct_type.cls._fields.index(name)
    word = sum(map(_word_count, struct_type.members[:position]))
    return _read(context, builder, struct_type.members[position], image, word)


def _read(context: Any, builder: Any, member: Any, image: Any, word: int) -> Any:
    def load(offset: int, kind: Any) -> Any:
        address = builder.gep(image, [cgutils.intp_t((word + offset) * _WORD_BYTES)], inbounds=True)
        loaded = builder.load(builder.bitcast(address, kind.as_pointer()))
        # No store can change an image, so a field need be read only once.
        loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
        return loaded

    if isinstance(member, StructType):
        return builder.gep(image, [cgutils.intp_t(word * _WORD_BYTES)], inbounds=True)
    if isinstance(member, numba.types.BaseTuple):
        starts = [word + sum(map(_word_count, tuple(member)[:position])) for position in range(len(member))]
        items = [_read(context, builder, item, image, start) for item, start in zip(member, starts, strict=True)]
        return context.make_tuple(builder, member, items)
    if isinstance(member, numba.types.Array):
        model, element = context.data_model_manager[member], context.get_data_type(member.dtype)
        shape = [load(1 + axis, cgutils.intp_t) for axis in range(member.ndim)]
        strides = [load(1 + member.ndim + axis, cgutils.intp_t) for axis in range(member.ndim)]
        fields = {
            "data": load(0, element.as_pointer()),
            "nitems": functools.reduce(builder.mul, shape, cgutils.intp_t(1)),
            "itemsize": cgutils.intp_t(context.get_abi_sizeof(element)),
            "shape": cgutils.pack_array(builder, shape, cgutils.intp_t),
            "strides": cgutils.pack_array(builder, strides, cgutils.intp_t),
        }
        # Numba's `populate_array` goes through memory, in three times as many instructions.
        array = context.get_constant_null(member)
        for name, value in fields.items():
            array = model.set(builder, array, value, name)
        return array
    if member == numba.types.none:
        return context.get_dummy_value()
    if member == numba.boolean:
        return cgutils.as_bool_bit(builder, load(0, cgutils.intp_t))
    return load(0, context.get_value_type(member))


@unbox(StructType)  # type: ignore[untyped-decorator]
def _from_address(struct_type: StructType, address: Any, unboxing: Any) -> Any:
    return NativeValue(unboxing.pyapi.long_as_voidptr(address))

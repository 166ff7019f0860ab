"""A trace is a checked Arrow table in time order, with a record of where it came from."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NotRequired, Self, TypedDict

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from mrc.results import Shown
from mrc.trace.caveats import UNCLASSIFIED
from mrc.trace.conform import conform
from mrc.trace.schema import OBJECT_SCHEMA, PATH, PREFIX_SCHEMA
from mrc.warnings import ResultWarning

# For modules without kernels, which should not have to import Numba.
Array = NDArray[Any]


class Provenance(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a reader or generator knew beyond the rows. It is stored in the Parquet metadata."""

    format: str = "table"
    #: Token counts or sharing were inferred, not logged.
    estimated: bool = False
    #: Caveats that every result on this trace repeats.
    warnings: tuple[str, ...] = ()
    #: Where the rows are one model's part of a log. A budget may name any of them.
    whole_log_classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "warnings", self.coded_warnings)

    @property
    def coded_warnings(self) -> tuple[ResultWarning, ...]:
        """`warnings`, typed as what they are once a program's plain strings have been given a code."""
        return tuple(
            text if isinstance(text, ResultWarning) else ResultWarning(UNCLASSIFIED, text) for text in self.warnings
        )


class TraceTotals(TypedDict):
    kind: str
    requests: int
    duration_s: float | None
    input_tokens: NotRequired[int | None]
    output_tokens: NotRequired[int | None]
    size_bytes: NotRequired[int]


@dataclass(frozen=True)
class _Trace(Shown):
    table: pa.Table
    provenance: Provenance
    #: What messages call this trace, usually its file name.
    origin: str

    schema: ClassVar[pa.Schema]

    @classmethod
    def build(cls, table: pa.Table, provenance: Provenance, origin: str) -> Self:
        """Check `table`, give it the schema's types and put it in time order. Ties keep their order."""
        return cls(conform(table, cls.schema, origin), provenance, origin)

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def has(self, column: str) -> bool:
        return column in self.table.column_names

    def numbers(self, column: str, dtype: DTypeLike, missing: float = 0) -> Array:
        """A column as an array that kernels accept, with `missing` for absent values."""
        if not self.has(column):
            return np.full(len(self), missing, dtype)
        values = self.table[column]
        if values.null_count and pa.types.is_boolean(values.type):
            values, missing = values.cast(pa.float32()), float(missing)
        return as_array(values.fill_null(missing) if values.null_count else values, dtype)

    def labels(self, column: str) -> tuple[NDArray[np.int32], list[str | None]]:
        """A text column as codes and their names, numbered by first appearance. None names the unlabelled rows."""
        if not self.has(column):
            return np.zeros(len(self), np.int32), [None]
        coded = self.table[column].combine_chunks()
        codes, used = dense_ids(coded.indices.fill_null(-1))
        return codes, [None if code < 0 else coded.dictionary[code].as_py() for code in used.to_pylist()]


@dataclass(frozen=True)
class PrefixTrace(_Trace):
    """One row per request, whose `path` places its tokens in the tree of all prompts."""

    kind: ClassVar[Literal["prefix"]] = "prefix"
    schema = PREFIX_SCHEMA

    def labels(self, column: str) -> tuple[NDArray[np.int32], list[str | None]]:
        # Every replay asks for them many times, and requests are few enough to keep them.
        known = vars(self).setdefault("_labels", {})
        codes, names = known[column] = known.get(column) or super().labels(column)
        return codes.copy(), list(names)

    def paths(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """(offsets, chains, tokens): row r has the entries from offsets[r] up to offsets[r + 1]."""
        path = self.table["path"]
        offsets = np.zeros(len(self) + 1, np.int64)
        np.cumsum(pc.list_value_length(path).to_numpy(), out=offsets[1:])
        entries = pc.list_flatten(path)
        chains, tokens = (as_array(pc.struct_field(entries, name), np.int64) for name in ("chain", "tokens"))
        return offsets, chains, tokens

    @property
    def hash_block_tokens(self) -> int | None:
        """The coarsest block size at which the source showed sharing. None if it showed single tokens."""
        coarsest = pc.max(self.table["hash_block_tokens"]).as_py() if self.has("hash_block_tokens") else 0
        return coarsest if coarsest > 1 else None

    def sharing_step_tokens(self) -> NDArray[np.int64]:
        """Per row: the log shows sharing only in multiples of this, so a prompt seems to end at the last of them."""
        return self.numbers("hash_block_tokens", np.int64).clip(1)


@dataclass(frozen=True)
class ObjectTrace(_Trace):
    """One row per access to a key."""

    kind: ClassVar[Literal["object"]] = "object"
    schema = OBJECT_SCHEMA


Trace = PrefixTrace | ObjectTrace


def path_column(offsets: Array, chains: Array, tokens: Array) -> pa.Array:
    """The `path` column for arrays shaped like those of `PrefixTrace.paths`."""
    fields = [pa.array(chains, pa.int64()), pa.array(tokens, pa.int64())]
    entries = pa.StructArray.from_arrays(fields, fields=list(PATH.value_type))
    return pa.LargeListArray.from_arrays(pa.array(offsets, pa.int64()), entries)


def as_array(values: pa.Array | pa.ChunkedArray, dtype: DTypeLike) -> Array:
    """A writable, contiguous array. Numba would compile a kernel again for a read-only one."""
    return np.require(values.to_numpy(zero_copy_only=False), dtype, ["C", "W"])


def dense_ids(values: pa.Array | pa.ChunkedArray | Array) -> tuple[NDArray[np.int32], pa.Array]:
    """Number the distinct values from 0 by first appearance. Returns each row's number and the distinct values."""
    coded = pc.dictionary_encode(values)
    if isinstance(coded, pa.ChunkedArray):
        coded = coded.combine_chunks()
    return as_array(coded.indices, np.int32), coded.dictionary

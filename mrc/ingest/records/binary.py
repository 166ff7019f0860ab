"""Files of fixed-size records."""

from collections.abc import Iterator

import numpy as np

from mrc.ingest.files.sources import DamagedFileError, Source
from mrc.trace.types import Array

_BLOCK_BYTES = 1 << 23


def head_records(source: Source, dtype: np.dtype) -> Array:
    return np.frombuffer(source.head, dtype, len(source.head) // dtype.itemsize)


def read_records(source: Source, dtype: np.dtype) -> Iterator[Array]:
    source.unit = "record"
    rest, count = b"", 0
    while block := source.read(_BLOCK_BYTES):
        block = rest + block
        records = np.frombuffer(block, dtype, len(block) // dtype.itemsize)
        rest, count = block[records.nbytes :], count + len(records)
        yield records
    if rest:
        raise DamagedFileError(
            f"{source.place(count + 1)}: the file is truncated: the record has {len(rest)} of {dtype.itemsize} bytes."
        )

"""VMware's vscsi block traces, as libCacheSim reads them: a request's key is its first block."""

import numpy as np
import pyarrow as pa

from mrc.ingest.files.sources import DamagedFileError
from mrc.ingest.job import Reader
from mrc.ingest.records.binary import head_records, read_records
from mrc.ingest.records.content import Content

_SIZES = [("serial", "<u4"), ("size_bytes", "<u4"), ("segments", "<u4")]
_COMMAND = [("command", "<u2"), ("subversion", "u1"), ("version", "u1")]
_PLACE = [("key", "<u8"), ("time_us", "<u8")]
_RECORDS = {1: np.dtype(_SIZES + _COMMAND + _PLACE), 2: np.dtype([*_COMMAND, *_SIZES, *_PLACE, ("latency", "<u8")])}


class Vscsi(Reader):
    @staticmethod
    def matches(content: Content) -> bool:
        return content.is_binary and _record_type(content) is not None

    def read(self, content: Content) -> None:
        if (dtype := _record_type(content)) is None:
            raise DamagedFileError(f"{content.name}: the records are not vscsi version 1 or 2.")
        for records in read_records(content.source, dtype):
            columns = {
                "time_s": records["time_us"] / 1e6,
                "key": records["key"].astype(np.uint64),
                "size_bytes": records["size_bytes"].astype(np.int64),
            }
            self.job.add_accesses(content, pa.table(columns))


def _record_type(content: Content) -> np.dtype | None:
    """There is no header, but every record states its version."""
    for version, dtype in _RECORDS.items():
        records = head_records(content.source, dtype)[:4096]
        if len(records) > 1 and (records["version"] == version).all() and (records["command"] < 256).all():
            return dtype
    return None

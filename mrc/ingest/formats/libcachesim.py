"""libCacheSim's binary traces: oracleGeneral, and lcs, which has a header and more fields."""

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.ingest.files.sources import DamagedFileError
from mrc.ingest.job import Reader
from mrc.ingest.records.binary import head_records, read_records
from mrc.ingest.records.content import Content
from mrc.trace.export import ORACLE_GENERAL

_NEVER = (-1, 2**63 - 1)
_MAGIC = (0x123456789ABCDEF0).to_bytes(8, "little")
_HEADER_BYTES = 8192
_V2 = [("time_s", "<u4"), ("key", "<u8"), ("size_bytes", "<u4"), ("operation", "<u4"), ("next", "<i8")]
_V3 = [("time_s", "<u4"), ("key", "<u8"), ("size_bytes", "<i8"), ("operation", "<u4"), ("ttl", "<u4"), ("next", "<i8")]
_LCS_RECORDS = {1: ORACLE_GENERAL, 2: np.dtype(_V2), 3: np.dtype(_V3)} | {
    4 + power: np.dtype([*_V3, ("features", "<u4", (1 << power,))]) for power in range(5)
}


class OracleGeneral(Reader):
    @staticmethod
    def matches(content: Content) -> bool:
        """There is no header, but each record points to the next access of its key, which chance would not."""
        if not content.is_binary:
            return False
        records = head_records(content.source, ORACLE_GENERAL)[:4096]
        following = records["next"]
        points_ahead = np.isin(following, _NEVER) | ((following > np.arange(len(records))) & (following < 2**40))
        return "oraclegeneral" in content.name.rpartition("/")[2].lower() or bool(len(records) and points_ahead.all())

    def read(self, content: Content) -> None:
        self._read_records(content, ORACLE_GENERAL)

    def _read_records(self, content: Content, dtype: np.dtype) -> int:
        count = 0
        for records in read_records(content.source, dtype):
            sizes, following = records["size_bytes"], records["next"]
            is_bad = (sizes < 0) | ((following >= 2**40) & (following != _NEVER[1])) | (following < -2)
            if is_bad.any():
                cause = "the size or the next access is impossible, so this may be another format"
                self.report.reject(content.source, count + int(is_bad.argmax()) + 1, cause, int(is_bad.sum()))
            if len(empty := np.flatnonzero(sizes == 0)):
                what = "Accesses of size 0, which are kept here and dropped by libCacheSim"
                self.report.tally("zero-size-accesses", what, content.source.place(count + empty[0] + 1), len(empty))
            count, records = count + len(records), records[~is_bad]
            types = {"time_s": np.float64, "key": np.uint64, "size_bytes": np.int64}
            columns = {name: pa.array(records[name].astype(wanted)) for name, wanted in types.items()}
            if "operation" in (dtype.names or ()):
                columns["tenant"] = pa.array(records["operation"] >> 8).cast(pa.string()).dictionary_encode()
            self.job.add_accesses(content, pa.table(columns))
        return count


class Lcs(OracleGeneral):
    @staticmethod
    def matches(content: Content) -> bool:
        return content.source.head.startswith(_MAGIC)

    def read(self, content: Content) -> None:
        header = content.source.read(_HEADER_BYTES)
        if len(header) < _HEADER_BYTES or not (header.startswith(_MAGIC) and header.endswith(_MAGIC)):
            raise DamagedFileError(f"{content.name}: the lcs header is truncated or damaged.")
        version, _, stated_count = np.frombuffer(header, "<i8", 3, offset=8).tolist()
        if version not in _LCS_RECORDS:
            raise MrcError(f"{content.name}: the file is lcs version {version}, and mrc reads versions 1 to 8.")
        count = self._read_records(content, _LCS_RECORDS[version])
        if count < stated_count:
            raise DamagedFileError(
                f"{content.name}: the file is truncated: it has {count:,} of {stated_count:,} records."
            )

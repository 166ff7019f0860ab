"""The cache2k benchmark's traces: big-endian 32-bit keys, with no header."""

import numpy as np
import pyarrow as pa

from mrc.ingest.job import Reader
from mrc.ingest.records.binary import head_records, read_records
from mrc.ingest.records.content import Content

_KEY = np.dtype(">i4")


class Cache2k(Reader):
    @staticmethod
    def matches(content: Content) -> bool:
        """Any bytes are valid keys, so it takes the usual file name and repeats, or else keys that are all small."""
        if not content.is_binary:
            return False
        keys = head_records(content.source, _KEY)[:65536]
        distinct = len(np.unique(keys))
        are_small = distinct > 1 and bool(np.all(np.abs(keys.astype(np.int64)) < 2**24))
        is_named = ".trace" in content.name.rpartition("/")[2].lower()
        return are_small or (is_named and 1 < distinct < 0.99 * len(keys))

    def read(self, content: Content) -> None:
        for keys in read_records(content.source, _KEY):
            self.job.add_accesses(content, pa.table({"key": keys.astype(np.int64)}))

"""Tables with a column of keys, and plain lists of keys."""

import pyarrow as pa
import pyarrow.compute as pc

from mrc.errors import MrcError
from mrc.ingest.fields import field_named, plain
from mrc.ingest.job import Reader
from mrc.ingest.records.batch import RecordBatch
from mrc.ingest.records.clock import with_times
from mrc.ingest.records.content import Content
from mrc.ingest.trace.accesses import access_columns


class KeyTable(Reader):
    @staticmethod
    def matches(content: Content) -> bool:
        return content.sample.has("key") or _id_column(content) is not None

    def read(self, content: Content) -> None:
        if not content.sample.has("key") and (name := _id_column(content)):
            content.file.columns.setdefault("key", name)
        batches = content.batches()
        if not content.sample.has("key"):
            known = ", ".join(content.sample.names[:30])
            raise MrcError(f"{content.name}: no column is named key. Name one with --column key=NAME. It has: {known}.")
        previous = None
        for batch in with_times(batches):
            table = pa.table(access_columns(batch)).filter(batch.ok)
            if len(batch) and batch.lines[0] == content.source.unended_line and table.num_rows:
                table = self._unless_cut(table, previous, batch)
            self.job.add_accesses(content, table)
            previous = table

    def _unless_cut(self, last: pa.Table, previous: pa.Table | None, batch: RecordBatch) -> pa.Table:
        """A size that is the start of its key's earlier size shows that the last row was cut."""
        if previous is not None and batch.locate("size")[:1] == batch.names[-1:]:
            key, size = str(last["key"][0].as_py()), str(last["size_bytes"][0].as_py())
            earlier = previous["size_bytes"].filter(pc.equal(previous["key"].cast(pa.string()), key))
            sizes = set(map(str, earlier.unique().to_pylist()))
            if size not in sizes and any(whole.startswith(size) for whole in sizes):
                batch.reject(batch.ok, lambda _: "the size is cut short")
                return last.slice(0, 0)
        return last


class KeyList(KeyTable):
    @staticmethod
    def matches(content: Content) -> bool:
        """Prose has spaces, and a single word is no evidence of anything."""
        dialect = content.dialect
        if dialect is None or len(dialect.names) > 1 or len(dialect.sample) < 2:
            return False
        keys = [cells[0] for cells in dialect.sample]
        return not dialect.has_header and sum(len(key.split()) > 1 for key in keys) <= len(keys) // 20

    def read(self, content: Content) -> None:
        content.file.columns["key"] = "1"
        super().read(content)


def _id_column(content: Content) -> str | None:
    """A vague name is the key only among the usual columns, since most tables have an id that never repeats."""
    sample = content.sample
    unknown = [name for name in sample.names if field_named(name) is None and not name.isdecimal()]
    vague = [name for name in unknown if plain(name) in ("id", "obj", "object", "item")]
    return vague[0] if len(vague) == 1 and (len(unknown) == 1 or (sample.has("time") and sample.has("size"))) else None

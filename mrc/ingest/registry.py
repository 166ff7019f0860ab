"""The formats that mrc reads. Each is a module in `formats` with a `Reader` subclass, and a line here."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from mrc.ingest.job import Reader


@dataclass(frozen=True)
class Format:
    name: str
    #: The kind of trace that it gives.
    kind: Literal["prefix", "object", "either"]
    #: `module.Class` under `mrc.ingest.formats`, imported only when a file might be in this format.
    home: str
    summary: str

    def reader(self) -> "type[Reader]":
        module, _, name = self.home.partition(".")
        reader: type[Reader] = getattr(import_module(f"mrc.ingest.formats.{module}"), name)
        return reader


#: A file is in the first format that matches it, so the specific come before the general.
FORMATS = {
    entry.name: entry
    for entry in (
        Format("mrc", "either", "native.Native", "mrc's own Parquet traces"),
        Format("cache2k", "object", "cache2k.Cache2k", "cache2k benchmark traces: big-endian 32-bit keys"),
        Format("weka", "prefix", "weka.Weka", "WEKA kv-cache-tester conversations: a file, a folder or an archive"),
        Format("mooncake", "prefix", "mooncake.Mooncake", "Mooncake JSONL, and any rows of lengths and block hashes"),
        Format(
            "table", "object", "table.KeyTable", "CSV, Parquet or JSON rows with a key column, or --column key=NAME"
        ),
        Format("keys", "object", "table.KeyList", "one key a line"),
    )
}

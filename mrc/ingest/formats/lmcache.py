"""LMCache's lookup log: Unix seconds, and hex hashes of full chunks only."""

from mrc.ingest.formats.mooncake import Mooncake
from mrc.ingest.records.content import Content


class LmCache(Mooncake):
    marks = ("chunk_hashes",)
    time_unit, usual_block_tokens = "s", 256

    def read(self, content: Content) -> None:
        content.name_columns(quantization="dtypes", sharding="shapes")
        super().read(content)

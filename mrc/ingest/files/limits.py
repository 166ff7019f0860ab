"""Bounds far above what real logs need, so that a wrong or hostile file fails before it fills memory."""

#: One line, or one JSON record. A prompt of ten million tokens takes about 70 MiB as ids.
RECORD_BYTES = 256 << 20
#: Layers of compression and archives. A .tar.gz of .gz files has three.
ARCHIVE_DEPTH = 6
#: A compressed input may unpack to this much, plus the ratio times its own size. Agent logs reach a ratio of 225.
UNPACKED_FREE_BYTES = 512 << 20
UNPACKED_RATIO = 500

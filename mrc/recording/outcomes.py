"""What can become of a request at the recorder. All but the first are reasons for a dropped record."""

RECORDED = "recorded"
TOO_LONG, QUEUE_FULL, UNREADABLE = "too-long", "queue-full", "unreadable"
DISK_FULL, WRITE_FAILED, WRITER_STOPPED = "disk-full", "write-failed", "writer-stopped"
REDACTED = "redacted-by-litellm"


def describe(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())

"""What `mrc record` returns once it is stopped."""

from mrc.results import Result
from mrc.warnings import ResultWarning


class RecordResult(Result):
    url: str
    out: str
    #: The key's file.
    key: str
    recorded: int
    #: By the reason.
    dropped: dict[str, int]
    warnings: list[ResultWarning]

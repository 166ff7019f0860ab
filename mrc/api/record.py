"""`mrc.record`."""

from mrc.api.commands import command
from mrc.options.recording import RecordOptions
from mrc.recording.recorder import require_extra
from mrc.recording.result import RecordResult


@command(RecordOptions)
def record(options: RecordOptions) -> RecordResult:
    """Pass requests on to a server, and log their times, usage and sharing but no text. It returns once stopped."""
    require_extra("aiohttp", "cryptography")
    from mrc.recording.proxy import run_proxy

    return run_proxy(options)

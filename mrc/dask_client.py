"""The connection to a Dask cluster."""

from typing import Any

from mrc.errors import MrcError


def connect(scheduler: Any) -> tuple[Any, bool]:
    """A client for an address, or for a Dask cluster or client, and whether the caller lent it."""
    try:
        import distributed
    except ImportError as error:
        raise MrcError('--scheduler needs Dask. Install the extra: pip install ".[dask]".') from error
    if isinstance(scheduler, distributed.Client):
        return scheduler, True
    try:
        return distributed.Client(scheduler, set_as_default=False), False
    except (OSError, ValueError, TypeError) as error:
        raise MrcError(f"cannot reach the Dask scheduler at {scheduler}: {error}.") from error

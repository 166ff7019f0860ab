"""How much memory a job may take, and refusing one that needs more."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from mrc.errors import MrcError
from mrc.units import format_bytes, parse_bytes

LIMIT_VARIABLE = "MRC_MAX_MEMORY"
# By cgroup version: the folder, and the names of the limit, of the use, and of the two parts of it that are page cache.
_CGROUP_V1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
_CGROUP_V2 = "", "memory.max", "memory.current", ("active_file", "inactive_file")


class TooLargeError(MrcError):
    """A job that would run out of memory."""

    needed_bytes: float = 0


def available_bytes(root: Path = Path("/")) -> int | None:
    """The least of what the machine and each enclosing cgroup have left. None where the system does not say."""
    if stated := os.environ.get(LIMIT_VARIABLE):
        return parse_bytes(stated, LIMIT_VARIABLE)
    return min([*_machine_room(root), *_cgroup_rooms(root)], default=None)


def fits(needed_bytes: float) -> bool:
    available = available_bytes()
    return available is None or needed_bytes <= available


def require(needed_bytes: float, what: str, advice: str) -> None:
    available = available_bytes()
    if available is not None and needed_bytes > available:
        error = TooLargeError(
            f"{what} would take about {format_bytes(needed_bytes)} of memory, and {format_bytes(available)} is "
            f"available. {advice} To try anyway, set {LIMIT_VARIABLE} to a larger size."
        )
        error.needed_bytes = needed_bytes
        raise error


def share_that_fits(needed_bytes: float) -> float:
    """A round share of a job that takes at most half of what is available."""
    shares = [step / 10.0**power for power in range(1, 7) for step in (5, 2, 1)]
    return next((share for share in shares if fits(2 * share * needed_bytes)), shares[-1])


def sample_that_fits(needed_bytes: float) -> str:
    return f"--sample {100 * share_that_fits(needed_bytes):g}%"


def _machine_room(root: Path) -> Iterator[int]:
    try:
        yield _counters(root / "proc/meminfo")["MemAvailable:"] * 1024
    except (OSError, KeyError):
        with suppress(AttributeError, ValueError, OSError):
            yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _cgroup_rooms(root: Path) -> Iterator[int]:
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, use, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        group = PurePosixPath(path.lstrip("/"))
        for enclosing in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / mount / enclosing
            # A container sees only some of these folders, and "max" is no limit.
            with suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                counters = _counters(folder / "memory.stat")
                yield max(0, room + sum(counters.get(name, 0) for name in reclaimable))


def _counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}

"""What a shootout returns."""

from collections.abc import Mapping
from typing import Any, TypedDict

from mrc.results import Result, Row, Table
from mrc.warnings import ResultWarning


class CellNames(TypedDict):
    """The columns that say which cell a row is."""

    trace: str
    #: None for one cache.
    system: str | None
    seed: int
    policy: str
    size_given: str


class Failure(CellNames):
    cause: str
    #: Of a fault that is not the input's.
    traceback: str | None


class Regression(CellNames):
    measure: str
    old: float
    new: float


class CellCounts(TypedDict):
    total: int
    ran: int
    reused: int
    failed: int
    trace_loads: int


class Against(TypedDict):
    table: str
    tolerance: float
    compared: int
    only_old: int
    only_new: int


NAMES = list(CellNames.__annotations__)


class ShootoutResult(Result):
    summary: str
    out: str
    code_version: str
    #: The policy that each label stands for.
    labels: dict[str, str]
    cells: CellCounts
    failures: Table[Failure]
    warnings: list[ResultWarning]
    against: Against | None
    regressions: Table[Regression]
    passed: bool
    #: Means over seeds: for each policy, for each policy and size, and for each cell.
    standings: Table[Row]
    by_size: Table[Row]
    means: Table[Row]
    #: The rules and assumptions of each trace and system.
    settings: Table[Row]
    #: Their columns depend on the kinds of trace and on the systems' tiers.
    curves: Table[Row]
    #: This job's copy of results.parquet.
    table: str


def cell_id(row: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(row[name] for name in NAMES)


def trace_on_system(row: Mapping[str, Any]) -> str:
    return " on ".join(filter(None, (row["trace"], row["system"])))


def describe_cell(row: Mapping[str, Any]) -> str:
    seed = f", seed {row['seed']}" if row["seed"] else ""
    return f"{row['policy']} at {row['size_given']} of {trace_on_system(row)}{seed}"

"""`--against`: the cells that are worse than in an earlier table."""

import io

import polars as pl

from mrc.batch.storage import StoragePath
from mrc.batch.table import NAMES
from mrc.errors import MrcError
from mrc.files import PathLike
from mrc.results import Row

RESULTS = "results.parquet"
#: Lower is better for each.
MEASURES = ("miss_ratio", "usd_per_mtok", "effective_latency_ns", "ttft_p99_s", "step_p99_s")
#: Sums of floats may differ this much between machines.
_ROUNDING = 1e-9


class Baseline:
    def __init__(self, given: PathLike) -> None:
        """`given` is an earlier output folder or its table."""
        place = StoragePath.at(given)
        self._place = place = place / RESULTS if place.is_folder else place
        if not place.is_file:
            raise MrcError(f"--against {place.shown}: no such file. Give the folder or table of an earlier shootout.")
        try:
            table = pl.read_parquet(io.BytesIO(place.read()))
        except (pl.exceptions.PolarsError, OSError) as error:
            raise MrcError(f"--against {place.shown}: not a Parquet table: {error}") from error
        if absent := [name for name in (*NAMES, MEASURES[0]) if name not in table.columns]:
            raise MrcError(f"--against {place.shown}: not a shootout's table, as it has no column {absent[0]}.")
        if wrong := [name for name in MEASURES if name in table.columns and not table[name].dtype.is_numeric()]:
            raise MrcError(f"--against {place.shown}: the column {wrong[0]} does not hold numbers.")
        self._rows = {_names(row): row for row in table.iter_rows(named=True)}

    def check_overlap(self, cells: list[Row]) -> None:
        """A nightly job that compares nothing must not pass."""
        if not any(_names(cell) in self._rows for cell in cells):
            raise MrcError(
                f"--against {self._place.shown}: it has no cell of this shootout. Cells are matched by the names of "
                "their trace, system and policy, their seed, and their size as given."
            )

    def compare(self, rows: list[Row], tolerance: float) -> Row:
        pairs = [(self._rows[_names(row)], row) for row in rows if _names(row) in self._rows]
        regressions = [
            {name: new[name] for name in NAMES} | {"measure": measure, "old": old[measure], "new": new[measure]}
            for old, new in pairs
            for measure in MEASURES
            if None not in (old.get(measure), new.get(measure))
            and new[measure] > old[measure] * (1 + tolerance + _ROUNDING)
        ]
        counts = {"compared": len(pairs), "only_old": len(self._rows) - len(pairs), "only_new": len(rows) - len(pairs)}
        return {"against": {"table": self._place.shown, "tolerance": tolerance} | counts, "regressions": regressions}


def _names(row: Row) -> tuple[object, ...]:
    return tuple(row[name] for name in NAMES)

"""`--against`: the cells that are worse than in an earlier table."""

import io
from typing import cast

import polars as pl

from mrc.batch.result import NAMES, Against, CellNames, Regression, cell_id
from mrc.batch.storage import StoragePath
from mrc.errors import MrcError
from mrc.files import PathLike
from mrc.results import Row

RESULTS = "results.parquet"
#: Lower is better for each.
MEASURES = ("miss_ratio", "usd_per_mtok", "effective_latency_ns", "ttft_p99_s", "step_p99_s")
#: Sums of floats may differ this much between machines.
_ROUNDING = 1e-9


class Baseline:
    def __init__(self, folder_or_table: PathLike) -> None:
        path = StoragePath.at(folder_or_table)
        path = path / RESULTS if path.is_folder else path
        self._name = path.shown
        if not path.is_file:
            raise self._refusal("no such file. Give the folder or table of an earlier shootout")
        try:
            table = pl.read_parquet(io.BytesIO(path.read()))
        except (pl.exceptions.PolarsError, OSError) as error:
            raise self._refusal(f"not a Parquet table: {error}") from error
        if absent := [name for name in (*NAMES, MEASURES[0]) if name not in table.columns]:
            raise self._refusal(f"not a shootout's table, as it has no column {absent[0]}")
        if wrong := [name for name in MEASURES if name in table.columns and not table[name].dtype.is_numeric()]:
            raise self._refusal(f"the column {wrong[0]} does not hold numbers")
        self._rows = {cell_id(row): row for row in table.iter_rows(named=True)}

    def check_overlap(self, cells: list[CellNames]) -> None:
        """A nightly job that compares nothing must not pass."""
        if not any(cell_id(cell) in self._rows for cell in cells):
            raise self._refusal(
                "it has no cell of this shootout. Cells are matched by the names of their trace, system and policy, "
                "their seed, and their size as given"
            )

    def compare(self, rows: list[Row], tolerance: float) -> tuple[Against, list[Regression]]:
        pairs = [(self._rows[cell_id(row)], row) for row in rows if cell_id(row) in self._rows]
        regressions = [
            cast(Regression, {name: new[name] for name in NAMES} | {"measure": key, "old": old[key], "new": new[key]})
            for old, new in pairs
            for key in MEASURES
            if None not in (old.get(key), new.get(key)) and new[key] > old[key] * (1 + tolerance + _ROUNDING)
        ]
        count = len(pairs)
        only_old, only_new = len(self._rows) - count, len(rows) - count
        against = Against(table=self._name, tolerance=tolerance, compared=count, only_old=only_old, only_new=only_new)
        return against, regressions

    def _refusal(self, reason: str) -> MrcError:
        return MrcError(f"--against {self._name}: {reason}.")

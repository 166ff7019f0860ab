"""What a Dask worker does with a cell. It needs mrc and the traces; the user's other files come with the cell."""

import threading
from dataclasses import replace

from mrc.batch.cell_runner import CellRunner, Finished
from mrc.batch.cells import Cell
from mrc.batch.digests import code_version
from mrc.batch.traces import Held
from mrc.trace import Trace

#: A job that was killed never says that it is done, so only the latest are kept.
_MOST_JOBS = 4
_workshops: dict[str, CellRunner] = {}
_lock = threading.Lock()


class Order:
    """One cell as a task. Dask would walk through the cell's fields if it were an argument."""

    def __init__(self, job_id: str, version: str, cell: Cell) -> None:
        self._job_id, self._version, self._cell = job_id, version, cell

    def __call__(self, rows: Trace | None) -> Finished:
        if self._version != code_version():
            return Finished(None, f"a worker runs mrc {code_version()}, and this job {self._version}.")
        with _lock:
            workshop = _workshops.pop(self._job_id, None) or CellRunner()
            _workshops[self._job_id] = workshop
            for old in list(_workshops)[:-_MOST_JOBS]:
                del _workshops[old]
        cell = self._cell
        return workshop.run(cell if rows is None else replace(cell, source=Held(cell.source_digest, rows)))


def forget(job_id: str, source_digest: str) -> None:
    if workshop := _workshops.get(job_id):
        workshop.forget(source_digest)


def end_job(job_id: str) -> None:
    with _lock:
        _workshops.pop(job_id, None)

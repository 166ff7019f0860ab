"""Runs cells, on a local thread or a worker, and keeps each trace loaded for as long as its job needs it."""

import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from mrc.batch.cache_cells import CacheCells
from mrc.batch.cells import Setting, ShootoutCell
from mrc.batch.fleet_cells import FleetCells
from mrc.batch.parcels import unpack
from mrc.batch.policy_sources import policy_digest
from mrc.batch.storage import is_url
from mrc.batch.traces import Files, Held, Source
from mrc.batch.user_files import paths_holding
from mrc.digests import digest_of
from mrc.errors import MrcError
from mrc.options.analysis import AnalysisOptions
from mrc.results import Row
from mrc.trace import Trace

_importing = threading.Lock()


class Task(NamedTuple):
    cell: ShootoutCell
    #: It counts up in the order of sending.
    number: int
    #: The digests of the traces that had cells under way when it was sent.
    needed: frozenset[str]

    def with_rows(self, trace: Trace | None) -> "Task":
        """A trace that no file holds is sent to a worker once, and not with every cell."""
        return self._replace(cell=replace(self.cell, source=Held(self.cell.source.digest, trace)))


class Finished(NamedTuple):
    key: str
    #: None if the cell failed.
    record: Row | None = None
    cause: str = ""
    traceback: str | None = None
    #: Whether the trace was loaded for this cell.
    has_loaded: bool = False


class CellRunner:
    """Runs the cells of one trace, which it loads and sets up once however many threads ask."""

    def __init__(self, source: Source) -> None:
        self._source, self._lock = source, threading.RLock()
        self._made: dict[str, Any] = {}
        self._loaded_for: str | None = None

    def run(self, cell: ShootoutCell) -> Finished:
        record, cause, trail = None, "", None
        paths: dict[str, str] = {}
        try:
            classes = {name: unpack(parcel) for name, parcel in cell.classes.items()}
            # An edit while the cell ran may have got into it. The second try then has a copy of the old file.
            while record is None or paths != paths_holding(cell.files):
                paths = paths_holding(cell.files)
                record = self._measure(cell.with_files(paths | classes))
        except MrcError as error:
            record, cause = None, str(error)
        # A user's policy may call sys.exit.
        except (Exception, SystemExit) as error:
            record, cause, trail = None, f"{type(error).__name__}: {error}", traceback.format_exc()
        for name, path in paths.items():
            cause = cause.replace(path, name)
        return Finished(cell.key, record, cause, trail, self._loaded_for == cell.key)

    def _measure(self, cell: ShootoutCell) -> Row:
        with _importing:
            if policy_digest(cell.policy, *cell.setting.policies) != cell.policy_digest:
                raise MrcError("a module that the policy draws on has been edited, or differs on a worker.")
        cells = self._once(digest_of(cell.setting), lambda: self._set_up(cell))
        start_s = time.perf_counter()
        record: Row = cells.measure(cell.policy, cell.names["size_given"], cell.names["seed"])
        record["run_s"] = time.perf_counter() - start_s
        record["warnings"] = [(warning.code, str(warning)) for warning in record["warnings"]]
        if files := self._left_on_disk(cell.setting):
            files.check_unchanged({})
        return record

    def _set_up(self, cell: ShootoutCell) -> CacheCells | FleetCells:
        def load() -> Trace:
            self._loaded_for = cell.key
            return replace(self._source.load(), origin=cell.names["trace"])

        if not isinstance(options := cell.setting.options, AnalysisOptions):
            return FleetCells(self._once("trace", load), options, cell.setting.system)
        files = self._left_on_disk(cell.setting)
        return CacheCells(files.labelled if files else self._once("trace", load), options)

    def _left_on_disk(self, setting: Setting) -> Files | None:
        """A trace that is streamed or sampled may not fit in memory, so `analyze` reads it in pieces for each cell."""
        source, options = self._source, setting.options
        if isinstance(options, AnalysisOptions) and isinstance(source, Files) and not any(map(is_url, source.inputs)):
            return source if options.sample or options.stream else None
        return None

    def _once(self, key: str, make: Callable[[], Any]) -> Any:
        with self._lock:
            if key not in self._made:
                try:
                    self._made[key] = make()
                except MrcError as error:
                    # A bad trace is read once too.
                    self._made[key] = MrcError(str(error))
        if isinstance(made := self._made[key], MrcError):
            raise MrcError(str(made))
        return made


class CellRunners:
    """One job's runners in this process."""

    def __init__(self) -> None:
        self.by_trace: dict[str, CellRunner] = {}
        self._newest, self._lock = -1, threading.Lock()

    def for_task(self, task: Task) -> CellRunner:
        with self._lock:
            # A cluster may reorder tasks, and an old one does not know which traces came after it.
            if task.number > self._newest:
                self._newest = task.number
                self.by_trace = {digest: self.by_trace[digest] for digest in task.needed & self.by_trace.keys()}
            return self.by_trace.setdefault(task.cell.source.digest, CellRunner(task.cell.source))

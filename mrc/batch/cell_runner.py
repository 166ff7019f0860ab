"""Runs cells, on a local thread or a worker, and keeps a trace loaded until it is told to forget it."""

import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from mrc.batch.cache_cells import SingleBench, WholeAnalysis, make_bench
from mrc.batch.cells import Cell
from mrc.batch.digests import digest_of, policy_digest
from mrc.batch.fleet_cells import FleetBench
from mrc.batch.storage import is_url
from mrc.batch.traces import Files, load_as
from mrc.batch.user_files import paths_holding
from mrc.errors import MrcError
from mrc.options.analysis import AnalysisOptions
from mrc.results import Row
from mrc.trace import Trace

Kept = TypeVar("Kept")


class Finished(NamedTuple):
    """A record or a cause, never both."""

    record: Row | None
    cause: str | None = None
    #: Of a fault that is not the input's.
    traceback: str | None = None
    #: Whether the trace was loaded for this cell.
    has_loaded: bool = False


class _Once:
    """Makes each thing once, however many threads ask."""

    def __init__(self) -> None:
        self._slots: dict[str, tuple[threading.Lock, list[Any]]] = {}

    def forget(self, key: str) -> None:
        self._slots.pop(key, None)

    def get(self, key: str, make: Callable[[], Kept]) -> Kept:
        lock, held = self._slots.setdefault(key, (threading.Lock(), []))
        with lock:
            if not held:
                try:
                    held.append(make())
                except MrcError as error:
                    # A bad trace is read once too.
                    held.append(MrcError(str(error)))
        if isinstance(held[0], MrcError):
            raise MrcError(str(held[0]))
        made: Kept = held[0]
        return made


class CellRunner:
    def __init__(self) -> None:
        self._traces, self._importing = _Once(), threading.Lock()

    def forget(self, source_digest: str) -> None:
        self._traces.forget(source_digest)

    def run(self, cell: Cell) -> Finished:
        loads: list[str] = []
        paths: dict[str, str] = {}
        try:
            record = None
            # An edit while the cell ran may have got into it. The second try then has a copy of the old file.
            while record is None or paths != paths_holding(cell.files):
                paths = paths_holding(cell.files)
                record = self._measure(cell.with_files(paths), loads)
            return Finished(record, has_loaded=bool(loads))
        except MrcError as error:
            cause, trail = str(error), None
        # A user's policy may call sys.exit.
        except (Exception, SystemExit) as error:
            cause, trail = f"{type(error).__name__}: {error}", traceback.format_exc()
        for name, path in paths.items():
            cause = cause.replace(path, name)
        return Finished(None, cause, trail, bool(loads))

    def _measure(self, cell: Cell, loads: list[str]) -> Row:
        def load() -> tuple[Trace, _Once]:
            loads.append(cell.source_digest)
            return load_as(cell.source, cell.names["trace"]), _Once()

        with self._importing:
            if policy_digest(cell.policy, *cell.setting.policies) != cell.policy_digest:
                raise MrcError("a module that the policy draws on has been edited, or differs on a worker.")
        bench: SingleBench | WholeAnalysis | FleetBench
        if unloaded := _left_on_disk(cell):
            assert isinstance(cell.setting.options, AnalysisOptions)
            bench = WholeAnalysis(list(unloaded.inputs), cell.setting.options)
        else:
            trace, benches = self._traces.get(cell.source_digest, load)
            bench = benches.get(digest_of(cell.setting), lambda: _bench_for(cell, trace))
        start_s = time.perf_counter()
        record = bench.measure(cell.policy, cell.names["size_given"], cell.names["seed"])
        run_s = time.perf_counter() - start_s
        if unloaded:
            unloaded.check_unchanged({})
        return record | {"run_s": run_s}


def _left_on_disk(cell: Cell) -> Files | None:
    """A trace that is streamed or sampled may not fit in memory, so `analyze` reads it in pieces for each cell."""
    source, options = cell.source, cell.setting.options
    if isinstance(options, AnalysisOptions) and isinstance(source, Files) and not any(map(is_url, source.inputs)):
        return source if options.sample or options.stream else None
    return None


def _bench_for(cell: Cell, trace: Trace) -> SingleBench | WholeAnalysis | FleetBench:
    options, system = cell.setting.options, cell.setting.system
    if isinstance(options, AnalysisOptions):
        return make_bench(trace, options)
    return FleetBench(trace, options, system)

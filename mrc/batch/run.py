"""`mrc shootout`: every policy at every size on every trace and system, unattended."""

import io
import re
from collections import defaultdict
from typing import Any

from mrc.batch.cells import Cell, make_cells
from mrc.batch.cluster import Cluster
from mrc.batch.digests import code_version, digest_of
from mrc.batch.dispatch import Dispatch, Harvest, Progress
from mrc.batch.guarded import GuardedThreads
from mrc.batch.inputs import TraceEntrant, enter_policies, enter_systems, enter_traces
from mrc.batch.regression import RESULTS, Baseline
from mrc.batch.spec import read_spec
from mrc.batch.standings import find_standings
from mrc.batch.storage import StoragePath
from mrc.batch.store import Store
from mrc.batch.table import as_frame, make_rows
from mrc.batch.threads import Threads
from mrc.batch.traces import Files
from mrc.errors import MrcError
from mrc.files import check_output
from mrc.options.commands import ShootoutOptions
from mrc.results import Result, Row

REPORT = "report.html"


def run_shootout(options: ShootoutOptions) -> Result:
    spec, folder = read_spec(options), StoragePath.at(options.out)
    figure_folder = None if options.figures is None else StoragePath.at(options.figures)
    baseline = None if options.against is None else Baseline(options.against)
    policies, systems = enter_policies(spec.policies), enter_systems(spec.systems)
    entrants = enter_traces(spec, systems)
    cells = make_cells(entrants, systems, policies, spec.sizes)
    if baseline:
        asked = {own.name for own in policies if own.is_asked}
        baseline.check_overlap([cell.names for cell in cells if cell.names["policy"] in asked])
    _make_folders(folder, figure_folder, entrants)

    harvest = _run_missing(cells, folder, options.scheduler, options.threads, options.progress)
    if not harvest.records and not any(failure.traceback for failure in harvest.failures.values()):
        raise MrcError(f"no cell could run. {cells[0]}: {harvest.failures[cells[0].key].cause}")
    rows = make_rows(cells, harvest.records, policies)
    table = as_frame(rows)
    document: Row = {
        "summary": spec.summary,
        "out": folder.shown,
        "code_version": code_version(),
        "cells": _counts(harvest),
        "failures": [_failure(cell, harvest) for cell in cells if cell.key in harvest.failures],
        "warnings": _warnings(cells, harvest),
    }
    document |= baseline.compare(rows, options.tolerance) if baseline else {"against": None, "regressions": []}
    document["passed"] = not (document["failures"] or document["regressions"])
    document |= find_standings(table) | {"settings": _settings(cells, harvest), "curves": table.to_dicts()}

    table.write_parquet(content := io.BytesIO())
    # The next job in this folder replaces results.parquet, and leaves this copy.
    own_name = digest_of([(cell.key, cell.names) for cell in cells], [own.is_asked for own in policies])[:12]
    for place in (own_table := folder / "tables" / f"{own_name}.parquet", folder / RESULTS):
        place.write(content.getvalue())
    return Result(**document | {"table": own_table.shown})


def _make_folders(folder: StoragePath, figure_folder: StoragePath | None, entrants: list[TraceEntrant]) -> None:
    sources = [next(iter(own.sources.values())) for own in entrants]
    inputs = [path.resolve() for source in sources if isinstance(source, Files) for path in source.local_paths]
    for place in filter(None, (folder, figure_folder)):
        inside = [path for path in inputs if place.local and place.local.resolve().is_relative_to(path)]
        if inside:
            raise MrcError(f"{place.shown} lies in the trace {inside[0]}, and would be read as part of it next time.")
        place.make_folder()
    (folder / "tables").make_folder()
    for name in (RESULTS, REPORT):
        if path := (folder / name).local:
            check_output(path, inputs)


def _run_missing(
    cells: list[Cell], folder: StoragePath, scheduler: Any, threads: int | None, progress: Progress | None
) -> Harvest:
    with Store(folder) as store:
        dispatch = Dispatch(cells, store, progress)
        if not (missing := dispatch.find_missing()):
            return dispatch.harvest
        local = GuardedThreads if any(cell.policy_digest for cell in missing) else Threads
        pool = local(threads) if scheduler is None else Cluster(scheduler, dispatch.tell)
        with pool:
            dispatch.run(missing, pool)
        return dispatch.harvest


def _counts(harvest: Harvest) -> Row:
    finished, failed = len(harvest.records), len(harvest.failures)
    counts = {"total": finished + failed, "ran": harvest.ran, "reused": finished - harvest.ran, "failed": failed}
    return counts | {"trace_loads": harvest.trace_loads}


def _failure(cell: Cell, harvest: Harvest) -> Row:
    finished = harvest.failures[cell.key]
    return cell.names | {"cause": finished.cause, "traceback": finished.traceback}


def _warnings(cells: list[Cell], harvest: Harvest) -> list[str]:
    """Each kind once, as its first cell words it, with the traces that it concerns."""
    texts: dict[str, dict[str, None]] = defaultdict(dict)
    places: dict[str, dict[str, None]] = defaultdict(dict)
    for cell in cells:
        for text in harvest.records.get(cell.key, {}).get("warnings", ()):
            kind = re.sub(r"\d[\d.,]*( ?\w+)?", "", text)
            texts[kind][text] = None
            places[kind][" on ".join(filter(None, (cell.names["trace"], cell.names["system"])))] = None
    return [
        f"{', '.join(places[kind])}: {first}{' (These figures are of one cell; others differ.)' * bool(others)}"
        for kind, (first, *others) in texts.items()
    ]


def _settings(cells: list[Cell], harvest: Harvest) -> list[Row]:
    found: dict[tuple[str, str | None], Row] = {}
    for cell in cells:
        if record := harvest.records.get(cell.key):
            names = {"trace": cell.names["trace"], "system": cell.names["system"]}
            found.setdefault(
                tuple(names.values()), names | {field: record[field] for field in ("rules", "assumptions")}
            )
    return list(found.values())

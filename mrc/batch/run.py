"""`mrc shootout`: every policy at every size on every trace and system, unattended."""

import io
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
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
from mrc.batch.storage import StoragePath, without_secrets
from mrc.batch.store import Store
from mrc.batch.table import as_frame, make_rows
from mrc.batch.threads import Threads
from mrc.batch.traces import Files
from mrc.errors import MrcError
from mrc.files import PathLike, check_output
from mrc.ingest.paths import as_inputs, is_path
from mrc.options.flags import as_flags, running
from mrc.results import Result, Row
from mrc.units import parse_share

REPORT = "report.html"


def shootout(
    traces: Any,
    out: PathLike,
    *,
    policy: Any = None,
    sizes: str | int | Iterable[str | int] | None = None,
    system: PathLike | Iterable[PathLike] | None = None,
    seeds: int | str | Iterable[int] | None = None,
    scheduler: Any = None,
    threads: int | None = None,
    figures: PathLike | None = None,
    against: PathLike | None = None,
    tolerance: str | float = 0,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Run a spec file, or `traces`: paths, URLs, recipes or tables, in a list or by name. See docs/shootout.md.

    `options` are those of `analyze` and `simulate`. `scheduler` is an address, or a Dask cluster or client. A cell
    that fails raises nothing: it is listed in `failures`, and `passed` is false.
    """
    traces = traces if isinstance(traces, Mapping) else as_inputs(traces)
    options = {name: value for name, value in options.items() if value is not None}
    spec = read_spec(traces, {"policies": policy, "sizes": sizes, "systems": system, "seeds": seeds}, options)
    if threads is not None and (threads < 1 or scheduler is not None):
        raise MrcError("--threads must be 1 or more, and is for local runs: a cluster's workers have their own.")
    folder, figure_folder = StoragePath.at(out), None if figures is None else StoragePath.at(figures)
    allowed, baseline = parse_share(tolerance, "--tolerance"), None if against is None else Baseline(against)
    policies, systems = enter_policies(spec.policies), enter_systems(spec.systems)
    entrants = enter_traces(spec, systems)
    cells = make_cells(entrants, systems, policies, spec.sizes)
    if baseline:
        asked = {own.name for own in policies if own.is_asked}
        baseline.check_overlap([cell.names for cell in cells if cell.names["policy"] in asked])
    _make_folders(folder, figure_folder, entrants)

    harvest = _run_missing(cells, folder, scheduler, threads, progress)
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
    document |= baseline.compare(rows, allowed) if baseline else {"against": None, "regressions": []}
    document["passed"] = not (document["failures"] or document["regressions"])
    document |= find_standings(table) | {"settings": _settings(cells, harvest), "curves": table.to_dicts()}

    table.write_parquet(content := io.BytesIO())
    # The next job in this folder replaces results.parquet, and leaves this copy.
    own_name = digest_of([(cell.key, cell.names) for cell in cells], [own.is_asked for own in policies])[:12]
    for place in (own_table := folder / "tables" / f"{own_name}.parquet", folder / RESULTS):
        place.write(content.getvalue())
    result = Result(document | {"table": own_table.shown})
    flags = {"out": out, "policy": policy and spec.policies.items, "sizes": sizes and spec.sizes}
    flags |= {"system": system and spec.systems.items, **_seed_flag(seeds and spec.seeds)} | options
    token = running.set(_command(traces, flags | {"against": against, "tolerance": tolerance or None}))
    try:
        _write_report(result, folder, figure_folder)
    finally:
        running.reset(token)
    return result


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


def _seed_flag(seeds: Any) -> Row:
    """To `--seeds`, one number is a count."""
    return {"seed": seeds[0]} if seeds and len(seeds) == 1 else {"seeds": seeds or None}


def _command(traces: Any, flags: Row) -> str:
    inputs = list(traces.values()) if isinstance(traces, Mapping) else traces
    words = [*(str(item) if is_path(item) else "TABLE" for item in inputs), *as_flags(flags)]
    return shlex.join(["mrc", "shootout", *map(without_secrets, words)])


def _write_report(result: Result, folder: StoragePath, figure_folder: StoragePath | None) -> None:
    from mrc.report.shootout import write_html
    from mrc.report.shootout_print import for_print

    with (folder / REPORT).through_local_file() as path:
        write_html(result, path)
    if figure_folder:
        for name, content in for_print(result):
            (figure_folder / name).write(content)

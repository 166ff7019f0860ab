"""`mrc shootout`: every policy at every size on every trace and system, unattended."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing

from mrc.analysis.setup import with_baselines
from mrc.batch.cells import make_cells
from mrc.batch.dispatch import Dispatch
from mrc.batch.inputs import TraceInput, find_policies, find_systems, find_traces
from mrc.batch.regression import RESULTS, Baseline
from mrc.batch.result import CellNames, Failure, ShootoutResult, trace_on_system
from mrc.batch.spec import read_spec
from mrc.batch.standings import find_standings
from mrc.batch.storage import StoragePath
from mrc.batch.store import CellStore
from mrc.batch.table import as_frame, make_rows
from mrc.batch.traces import Files
from mrc.digests import code_version, digest_of
from mrc.errors import MrcError
from mrc.files import check_output
from mrc.options.commands import ShootoutOptions
from mrc.policies.spec import describe_labels
from mrc.results import Row
from mrc.trace.caveats import UNCLASSIFIED
from mrc.warnings import ResultWarning

REPORT = "report.html"


def run_shootout(options: ShootoutOptions) -> ShootoutResult:
    spec, folder = read_spec(options), StoragePath.at(options.out)
    baseline = None if options.against is None else Baseline(options.against)
    policies, systems, traces = find_policies(spec), find_systems(spec), find_traces(spec)
    baselines = {policy.text: policy for policy in with_baselines(list(policies.values()))[len(policies) :]}
    cells = make_cells(traces, systems, policies | baselines, dict.fromkeys(spec.options.sizes))
    if baseline:
        baseline.check_overlap([cell.names for cell in cells if cell.names["policy"] in policies])
    _make_folders(folder, options.figures, traces.values())

    with closing(CellStore(folder)) as store:
        (job := Dispatch(cells, store, options)).run_missing()
    failures = [
        Failure(**cell.names, cause=failed.cause, traceback=failed.traceback)
        for cell in cells
        if (failed := job.failures.get(cell.key))
    ]
    if not job.records and not any(failure["traceback"] for failure in failures):
        raise MrcError(f"no cell could run. {cells[0]}: {failures[0]['cause']}")
    table = as_frame(rows := make_rows(cells, job.records, policies))
    against, regressions = baseline.compare(rows, options.tolerance) if baseline else (None, [])
    standings, by_size, means = find_standings(table)
    finished = [(cell.names, job.records[cell.key]) for cell in cells if cell.key in job.records]

    table.write_parquet(content := io.BytesIO())
    # The next job in this folder replaces results.parquet, and leaves this copy.
    copy = folder / "tables" / f"{digest_of([(cell.key, cell.names) for cell in cells], list(policies))[:12]}.parquet"
    for path in (copy, folder / RESULTS):
        path.write(content.getvalue())
    return ShootoutResult(
        summary=spec.summary,
        out=folder.shown,
        code_version=code_version(),
        labels=describe_labels(policies.values()),
        cells=job.counts,
        failures=failures,
        warnings=_warnings(finished),
        against=against,
        regressions=regressions,
        passed=not (failures or regressions),
        standings=standings,
        by_size=by_size,
        means=means,
        settings=_settings(finished),
        curves=table.to_dicts(),
        table=copy.shown,
    )


def _make_folders(folder: StoragePath, figures: str | None, traces: Iterable[TraceInput]) -> None:
    sources = [next(iter(trace.sources.values())) for trace in traces]
    inputs = [path.resolve() for source in sources if isinstance(source, Files) for path in source.local_paths]
    for output in [folder] if figures is None else [folder, StoragePath.at(figures)]:
        if inside := [path for path in inputs if output.local and output.local.resolve().is_relative_to(path)]:
            raise MrcError(f"{output.shown} lies in the trace {inside[0]}, and would be read as part of it next time.")
        output.make_folder()
    (folder / "tables").make_folder()
    for name in (RESULTS, REPORT):
        if path := (folder / name).local:
            check_output(path, inputs)


def _warnings(finished: list[tuple[CellNames, Row]]) -> list[ResultWarning]:
    """Each once, as its first cell words it, with the traces that it concerns."""
    found: dict[tuple[str, int | str], list[tuple[str, str]]] = defaultdict(list)
    for names, record in finished:
        # A cell may have a code twice, as for two of its tiers.
        seen: Counter[str] = Counter()
        for code, text in record["warnings"]:
            found[code, text if code == UNCLASSIFIED else seen[code]].append((trace_on_system(names), text))
            seen[code] += 1
    warnings = []
    for (code, _), pairs in found.items():
        traces, (first, *others) = (dict.fromkeys(column) for column in zip(*pairs, strict=True))
        note = " (These figures are of one cell; others differ.)" if others else ""
        warnings.append(ResultWarning(code, f"{', '.join(traces)}: {first}{note}"))
    return warnings


def _settings(finished: list[tuple[CellNames, Row]]) -> list[Row]:
    found: dict[str, Row] = {}
    for names, record in finished:
        settings = {field: record[field] for field in ("rules", "assumptions")}
        found.setdefault(trace_on_system(names), {"trace": names["trace"], "system": names["system"]} | settings)
    return list(found.values())

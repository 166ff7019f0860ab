"""Cells without a system: the rows of `analyze`, one at a time, on a trace that is made ready once."""

import copy
from typing import Any

from mrc.analysis import caveats, summary
from mrc.analysis.analyze import analyze_cache
from mrc.analysis.costs import Hardware
from mrc.analysis.setup import AnalysisSetup, PreparedTrace
from mrc.catalog import Catalog
from mrc.ingest import ReadOptions
from mrc.options.analysis import AnalysisOptions, OffloadOptions
from mrc.options.serving import RoutingOptions
from mrc.policies.spec import PolicySpec
from mrc.replay.runner import Runner
from mrc.replay.scoring import Rules
from mrc.results import Row
from mrc.trace import Trace
from mrc.units import parse_size


def check_options(options: AnalysisOptions) -> tuple[Rules, Catalog, Hardware]:
    setup = AnalysisSetup(options)
    return setup.rules, setup.catalog, setup.hardware


def with_seed(runner: Runner, seed: int) -> Runner:
    """The copy shares the reuse distances, which no seed changes."""
    seeded = copy.copy(runner)
    seeded.seed = seed
    return seeded


class WholeAnalysis:
    """Runs all of `analyze` for each cell. It is slower than `SingleBench`, and heeds every option."""

    def __init__(self, trace: Trace | list[str], options: AnalysisOptions) -> None:
        self._trace, self._options = trace, options

    def measure(self, policy: str, size: str, seed: int) -> Row:
        result = analyze_cache(self._trace, self._options.changed(policy=[policy], sizes=[size], seed=seed, threads=1))
        found = {field: result[field] for field in ("rules", "assumptions", "warnings")}
        return found | {"row": result["curves"][0], "no_cache_usd": result["summary"]["no_cache"]["usd"]}


class SingleBench:
    def __init__(self, trace: Trace, options: AnalysisOptions) -> None:
        self._setup = setup = AnalysisSetup(options)
        self._prepared = prepared = PreparedTrace(setup, trace)
        self.shows_no_sharing = summary.shows_no_sharing(prepared.workload)
        self._common: dict[str, Any] = {
            "rules": setup.rules.describe(prepared.workload),
            "assumptions": prepared.pricing.describe() | setup.describe(is_token_loop=prepared.loop is not None),
            "warnings": [*prepared.warnings, *prepared.pricing.warnings()],
            "no_cache_usd": prepared.pricing.without_cache()["usd"],
        }

    def measure(self, policy: str, size: str, seed: int) -> Row:
        setup, prepared = self._setup, self._prepared
        spec, [capacity] = setup.under_rules(PolicySpec.parse(policy)), prepared.capacities([parse_size(size)])
        row = prepared.row(capacity, prepared.run(spec, capacity, seed))
        warnings = caveats.bound_warnings([spec], setup.rules, prepared.pricing.scale, [capacity])
        return self._common | {"row": row, "warnings": [*self._common["warnings"], *warnings]}


def make_bench(trace: Trace, options: AnalysisOptions) -> SingleBench | WholeAnalysis:
    has_groups = any(options.part(group).given for group in (RoutingOptions, OffloadOptions))
    is_plain = not has_groups and options.sample is None and options.stream is None
    bench = SingleBench(trace, options) if is_plain else None
    already_read = options.changed(**dict.fromkeys(options.part(ReadOptions).given))
    return WholeAnalysis(trace, already_read) if bench is None or bench.shows_no_sharing else bench

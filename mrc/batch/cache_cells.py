"""Cells without a system: the rows of `analyze`, one at a time, on a trace that is made ready once."""

import copy
import threading
from typing import Any

from mrc.analysis import caveats, summary
from mrc.analysis.analyze import analyze_cache, choose_policies
from mrc.analysis.costs import Hardware, ObjectPricing, PrefixPricing, Pricing
from mrc.analysis.token_loop.costs import LoopPricing, loop_hardware
from mrc.catalog import Catalog
from mrc.ingest import ReadOptions
from mrc.options.analysis import AnalysisOptions, OffloadOptions
from mrc.options.serving import RoutingOptions
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.node import Node
from mrc.replay.footprint import threads_that_fit
from mrc.replay.preparation import prepare_workload, require_sizes
from mrc.replay.runner import Cell, Runner
from mrc.replay.scoring import Rules
from mrc.results import Row
from mrc.trace import Trace
from mrc.units import parse_size


def check_options(options: AnalysisOptions) -> tuple[Rules, Catalog, Hardware]:
    entries = Catalog(options.catalog)
    hardware = Hardware.choose(entries, Node.choose(entries, options), options)
    return options.part(Rules), entries, hardware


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
        self._rules, entries, hardware = check_options(options)
        workload, warnings, self._loop = prepare_workload(trace, self._rules, entries, options)
        self._runner, self._building = Runner(workload, self._rules.ttl_us), threading.Lock()
        self._pricing: Pricing
        if isinstance(workload, PrefixWorkload):
            self._pricing = PrefixPricing(hardware, workload, self._runner.reuse().seen_before)
        elif self._loop:
            hardware = loop_hardware(entries, self._loop, options)
            self._pricing = LoopPricing(hardware, workload, self._loop)
        else:
            self._pricing = ObjectPricing(hardware.for_objects(entries, options.backing), workload)
        self.shows_no_sharing = isinstance(workload, PrefixWorkload) and summary.shows_no_sharing(workload)
        self._reporting = summary.reporting_rows(workload) if workload.trace.has("cached_tokens") else None
        self._common: dict[str, Any] = {
            "rules": self._rules.describe(workload),
            "assumptions": self._pricing.describe() | {"model_is_default": options.model is None and not self._loop},
            "warnings": [*warnings, *self._pricing.warnings()],
            "no_cache_usd": self._pricing.without_cache()["usd"],
        }

    def measure(self, policy: str, size: str, seed: int) -> Row:
        (choice,) = choose_policies([policy], self._rules)
        require_sizes(self._loop, self._runner.workload, has_counts=parse_size(size).unit != "bytes")
        capacity, runner = self._pricing.scale.resolve(parse_size(size)), with_seed(self._runner, seed)
        cell = Cell(choice, capacity.amount, capacity.in_bytes)
        # What cells share is built under the lock, or each thread would build its own.
        with self._building:
            if choice.is_plain_lru or not choice.layers:
                runner.reuse(cell.in_bytes)
            else:
                threads_that_fit([(choice, runner.setup(cell))], 1, has_ttl=runner.ttl_us is not None)
        outcome = runner.run(cell)
        if self._rules.hit_rule == "any":
            outcome = outcome.counting_stranded()
        row = self._pricing.row(capacity, outcome)
        if self._reporting is not None:
            row["hits_where_reported"] = int(outcome.hits[self._reporting].sum())
        warnings = caveats.bound_warnings([choice], self._rules, self._pricing.scale, [capacity])
        return self._common | {"row": row, "warnings": [*self._common["warnings"], *warnings]}


def make_bench(trace: Trace, options: AnalysisOptions) -> SingleBench | WholeAnalysis:
    has_groups = any(options.part(group).given for group in (RoutingOptions, OffloadOptions))
    is_plain = not has_groups and options.sample is None and options.stream is None
    bench = SingleBench(trace, options) if is_plain else None
    already_read = options.changed(**dict.fromkeys(options.part(ReadOptions).given))
    return WholeAnalysis(trace, already_read) if bench is None or bench.shows_no_sharing else bench

"""Cells without a system: the rows of `analyze`, one at a time."""

from mrc.analysis.analyze import analyze_cache
from mrc.analysis.caveats import bound_warnings, checkpoint_warnings
from mrc.analysis.setup import AnalysisSetup, PreparedTrace
from mrc.analysis.summary import shows_no_sharing
from mrc.ingest import ReadOptions
from mrc.ingest.paths import Input
from mrc.options.analysis import AnalysisOptions, OffloadOptions
from mrc.policies.spec import PolicySpec
from mrc.results import Row
from mrc.trace import Trace
from mrc.units import parse_size


class CacheCells:
    def __init__(self, trace: Trace | list[Input], options: AnalysisOptions) -> None:
        """`trace` is one that has been read, or the paths of one to stream or sample."""
        self._trace, self._options, self._prepared = trace, options, None
        if not isinstance(trace, list):
            self._options = options.changed(**dict.fromkeys(options.part(ReadOptions).given))
            if options.sample is None and options.stream is None and not options.part(OffloadOptions).given:
                prepared = PreparedTrace(AnalysisSetup(options), trace)
                self._prepared = None if shows_no_sharing(prepared.workload) else prepared
                self._no_cache_usd = prepared.pricing.without_cache()["usd"]

    def measure(self, policy: str, size: str, seed: int) -> Row:
        if (prepared := self._prepared) is None:
            return self._analyze(policy, size, seed)
        setup, pricing = prepared.setup, prepared.pricing
        spec, [capacity] = setup.under_rules(PolicySpec.parse(policy)), prepared.capacities([parse_size(size)])
        rules = setup.rules.describe(prepared.workload) | prepared.routing
        of_policy = bound_warnings([spec], setup.rules, pricing.scale, [capacity])
        of_policy += checkpoint_warnings([spec], rules, [capacity])
        return {
            "row": prepared.row(spec, capacity, prepared.run(spec, capacity, seed)),
            "no_cache_usd": self._no_cache_usd,
            "rules": rules,
            "assumptions": pricing.describe() | {"model_is_default": setup.options.model is None and not prepared.loop},
            "warnings": [*prepared.warnings, *pricing.warnings(), *of_policy],
        }

    def _analyze(self, policy: str, size: str, seed: int) -> Row:
        """All of `analyze`, which is slower and heeds every option."""
        result = analyze_cache(self._trace, self._options.changed(policy=[policy], sizes=[size], seed=seed, threads=1))
        found = {"row": result["curves"][0], "no_cache_usd": result["summary"]["no_cache"]["usd"]}
        return found | {"rules": result.rules, "assumptions": result.assumptions, "warnings": result.warnings}

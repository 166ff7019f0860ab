"""`mrc analyze`: hits, bytes and dollars for each policy and size."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mrc.analysis import caveats, summary
from mrc.analysis.comparison import GROUPED_BY, Groups, against_baselines, find_winners, with_baselines
from mrc.analysis.costs import Hardware, ObjectPricing, PrefixPricing, Pricing
from mrc.analysis.explorer import explore
from mrc.analysis.large.route import IN_MEMORY, Route
from mrc.analysis.over_time import Windows, describe_lifetimes
from mrc.analysis.token_loop.analysis import describe_weights, offload_warnings
from mrc.analysis.token_loop.costs import LoopPricing, loop_hardware
from mrc.catalog import Catalog
from mrc.files import PathLike
from mrc.fleet.token_loop import require_one_node
from mrc.ingest import load
from mrc.ingest.paths import as_inputs
from mrc.options.analysis import AnalysisOptions
from mrc.options.serving import RoutingOptions
from mrc.policies.spec import OPT, PolicySpec, parse_policies
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.node import Node
from mrc.replay.capacities import Capacity
from mrc.replay.preparation import prepare_workload, read_options, require_sizes
from mrc.replay.runner import Cell, Runner
from mrc.replay.scoring import Rules, first_scored_row
from mrc.results import Result, Row
from mrc.version import __version__

if TYPE_CHECKING:
    from mrc.analysis.per_node import SplitRunner
    from mrc.jit.arrays import Array

Progress = Callable[[int, int], None]
_MODEL_IS_UNUSED = "--model has no effect on an object trace, whose entries have their own sizes."


def analyze_cache(
    trace: Any, options: AnalysisOptions, progress: Progress | None = None, *, with_explorer: bool = False
) -> Result:
    """`progress` is called with the number of finished and of all (policy, size) pairs, or past memory, rows."""
    trace, rules, entries = as_inputs(trace), options.part(Rules), Catalog(options.catalog)
    choices, asked, backing = choose_policies(options.policy, rules), list(options.sizes) or None, options.backing
    node = Node.choose(entries, options)
    hardware = Hardware.choose(entries, node, options)
    assumed = {"model_is_default": options.model is None, "seed": options.seed, "mrc_version": __version__}
    route = Route(trace, options, choices, hardware, entries, progress)
    if (document := route.analyze()) is not None:
        if options.model is not None and document["trace"]["kind"] == "object":
            document["warnings"].append(_MODEL_IS_UNUSED)
        return Result(**document | {"assumptions": document["assumptions"] | assumed})

    loaded = load(trace, read_options(options, entries, options.model))
    workload, warnings, loop = prepare_workload(loaded, rules, entries, options)
    require_sizes(loop, workload, has_counts=bool(asked) and all(size.unit != "bytes" for size in asked or ()))
    require_one_node(loop, options.nodes)
    if loop:
        hardware = loop_hardware(entries, loop, options)
    runner = Runner(workload, rules.ttl_us, options.seed, debug=options.debug)
    split = None
    if options.part(RoutingOptions).given:
        from mrc.analysis.per_node import SplitRunner

        split = SplitRunner(runner, options.router, options.nodes, partial_block=options.partial_block)
        hardware = replace(hardware, nodes=split.nodes)
    pricing: Pricing
    if isinstance(workload, PrefixWorkload):
        pricing = PrefixPricing(hardware, workload, runner.reuse().seen_before)
    elif loop:
        pricing = LoopPricing(hardware, workload, loop)
    else:
        pricing = ObjectPricing(hardware.for_objects(entries, backing), workload)
    if asked is None:
        capacities = pricing.scale.round_sizes(runner.least_capacity(choices))
    else:
        capacities = pricing.scale.resolve_all(asked)

    document = _Analysis(runner, pricing, rules, choices, capacities, split).run(options.threads, progress)
    document |= describe_weights(
        runner,
        loop,
        rules,
        choices,
        document["curves"],
        hardware.backing,
        options,
    )
    warnings += offload_warnings(document)
    document["assumptions"] |= assumed | ({"model_is_default": False} if loop else {})
    if options.model is not None and not isinstance(workload, PrefixWorkload) and not loop:
        warnings.append(_MODEL_IS_UNUSED)
    document["warnings"][:0] = warnings
    if with_explorer:
        document["explorer"] = explore(runner, hardware) if hardware.nodes == 1 else None
    return Result(**document | {"method": IN_MEMORY})


def choose_policies(policy: PathLike | Iterable[PathLike], rules: Rules) -> list[PolicySpec]:
    choices = list({choice.text: choice for choice in parse_policies(policy)}.values())
    for choice in choices:
        if choice.is_engine and (rules.partial_block or rules.hit_rule != "leading"):
            raise choice.refusal("an engine follows its own rules, which --partial-block and --hit-rule would change")
    if rules.retain_s is None:
        return choices
    # LRU keeps the promise as it is: what it evicts is the oldest.
    return [choice if choice.is_plain_lru else choice.with_part(f"retain:for_s={rules.retain_s}") for choice in choices]


class _Analysis:
    def __init__(
        self,
        runner: Runner,
        pricing: Pricing,
        rules: Rules,
        choices: list[PolicySpec],
        capacities: list[Capacity],
        split: "SplitRunner | None",
    ) -> None:
        self._runner, self._pricing, self._rules, self._split = runner, pricing, rules, split
        self._workload, self._choices, self._capacities = runner.workload, choices, capacities
        self._windows = Windows(self._workload, pricing.demand)
        trace, first_row = self._workload.trace, first_scored_row(self._workload)
        groups = [Groups(trace, name, first_row, pricing.demand) for name in GROUPED_BY if trace.has(name)]
        self._groups = [group for group in groups if len(group) > 1]
        self._window_rows: list[Row] = []
        self._group_rows: list[Row] = []

    def run(self, threads: int | None, progress: Progress | None) -> dict[str, Any]:
        workload, pricing = self._workload, self._pricing
        unit = self._capacities[0].unit
        same_unit = [capacity for capacity in self._capacities if capacity.unit == unit]
        reuse = self._runner.reuse(unit == "bytes")
        ceiling = summary.describe_ceiling(reuse, pricing.scale, unit, pricing.total)
        no_cache = pricing.without_cache()
        rows = self._measure(no_cache, threads, progress)
        online = [own for own, choice in zip(rows, self._choices, strict=True) if not choice.is_offline]
        winners, changes = find_winners([list(at_size) for at_size in zip(*online, strict=True)])
        lifetimes = describe_lifetimes(workload, reuse, pricing.scale, same_unit, pricing.total)
        windows, seen_before = self._windows, self._in_phase(reuse.seen_before)
        document = {
            "trace": summary.describe_trace(workload, pricing.scale),
            "rules": self._rules.describe(workload) | caveats.policy_rules(self._choices),
            "assumptions": pricing.describe(),
            "warnings": [
                *pricing.warnings(),
                *summary.length_warnings(workload, windows, seen_before, lifetimes["ttl_for_95_s"]),
                *caveats.bound_warnings(self._choices, self._rules, pricing.scale, self._capacities),
            ],
            "summary": ceiling
            | {
                "cheapest": summary.cheapest([row for own in online for row in own]),
                "no_cache": {"usd": no_cache["usd"], "usd_per_mtok": no_cache["usd_per_mtok"]},
                "engine_reported": summary.compare_with_engine(workload, reuse.seen_before),
            },
            "curves": [row for own in rows for row in own],
            "winners": winners if len(online) > 1 else [],
            "winner_changes": changes,
            "groups": self._group_rows,
            "lru_curve": summary.sample_curve(reuse, pricing.scale, same_unit, pricing.total),
            "over_time": lifetimes
            | {
                "window_starts_s": windows.starts_s,
                "window_first_steps": windows.first_steps,
                "window_totals": windows.totals.tolist(),
                "unbounded": windows.stability(seen_before),
                "windows": self._window_rows,
            },
        }
        if self._split is not None:
            document = _per_node(document, self._split)
        if isinstance(workload, PrefixWorkload) and summary.shows_no_sharing(workload):
            return caveats.without_hits(document, workload.trace.provenance.warnings)
        return document

    def _measure(self, no_cache: Row, threads: int | None, progress: Progress | None) -> list[list[Row]]:
        """The rows of each policy asked for."""
        choices = with_baselines(self._choices)
        pairs = [(choice, capacity) for choice in choices for capacity in self._capacities]
        cells = [Cell(choice, capacity.amount, capacity.in_bytes) for choice, capacity in pairs]
        rows: dict[str, list[Row]] = {choice.text: [] for choice in choices}
        reporting = summary.reporting_rows(self._workload) if self._workload.trace.has("cached_tokens") else None
        for done, outcome in enumerate((self._split or self._runner).run_all(cells, threads), 1):
            choice, capacity = pairs[done - 1]
            if self._rules.hit_rule == "any":
                outcome = outcome.counting_stranded()
            rows[choice.text].append({"policy": choice.text} | self._pricing.row(capacity, outcome))
            if reporting is not None:
                rows[choice.text][-1]["hits_where_reported"] = int(outcome.hits[reporting].sum())
            if choice in self._choices:
                names = {"policy": choice.text, "size": capacity.label, "capacity": capacity.amount}
                hits = self._in_phase(outcome.hits)
                self._window_rows.append(names | self._windows.stability(hits))
                self._group_rows += [names | row for groups in self._groups for row in groups.rows(hits)]
            if progress:
                progress(done, len(cells))
        lru, opt = next(rows[choice.text] for choice in choices if choice.is_plain_lru), rows.get(OPT)
        return [
            [
                row | against_baselines(row, lru[index], opt[index] if opt else None, no_cache)
                for index, row in enumerate(rows[choice.text])
            ]
            for choice in self._choices
        ]

    def _in_phase(self, hits: "Array") -> "Array":
        """Without the rows of a phase that is not scored."""
        demand = self._pricing.demand
        return hits if demand is None or isinstance(self._workload, PrefixWorkload) else hits & demand


def _per_node(document: dict[str, Any], split: "SplitRunner") -> dict[str, Any]:
    """What one pass says of sizes holds only for a cache that sees all the traffic."""
    document["rules"] |= {"nodes": split.nodes, "router": split.router.name}
    if split.nodes > 1:
        document["summary"]["sizes_reaching"] = document["lru_curve"] = []
        document["over_time"] |= {"ttl_surface": [], "ttl_by_size": []}
    return document

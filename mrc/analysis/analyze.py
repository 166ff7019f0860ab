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
from mrc.errors import MrcError
from mrc.files import PathLike, check_output
from mrc.fleet.token_loop import require_one_node
from mrc.ingest import ReadOptions, input_paths
from mrc.ingest.paths import as_inputs
from mrc.options.flags import recorded
from mrc.policies.spec import OPT, PolicySpec, parse_policies
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.node import Node
from mrc.replay.capacities import Capacity
from mrc.replay.preparation import open_workload, require_sizes
from mrc.replay.runner import Cell, Runner
from mrc.replay.scoring import Rules, check_seed, first_scored_row
from mrc.replay.token_loop import ModelOverrides
from mrc.results import Result, Row
from mrc.units import as_list, parse_size, require_positive
from mrc.version import __version__

if TYPE_CHECKING:
    from mrc.analysis.per_node import SplitRunner
    from mrc.jit.arrays import Array

Progress = Callable[[int, int], None]
_MODEL_IS_UNUSED = "--model has no effect on an object trace, whose entries have their own sizes."


@recorded
def analyze(
    trace: Any,
    *,
    policy: PathLike | Iterable[PathLike] = "lru,opt",
    sizes: str | int | Iterable[str | int] | None = None,
    nodes: int | None = None,
    router: str | None = None,
    block_size: int | None = None,
    partial_block: bool = False,
    hit_rule: str = "leading",
    warmup: str | int | None = None,
    ttl: str | float | None = None,
    retain: str | float | None = None,
    rate: float | None = None,
    object_size: str | int | None = None,
    phase: str = "all",
    batch: int | None = None,
    stream_dense: bool = False,
    context_tokens: int | None = None,
    target_tokens_per_s: float | None = None,
    cpu_gb_s: float | None = None,
    model: PathLike | None = None,
    gpu: str | None = None,
    gpus: int | None = None,
    kv_dtype: str | None = None,
    weight_bits: float | None = None,
    gpu_price: float | None = None,
    tier: str | None = None,
    tier_price: float | None = None,
    backing: str | None = None,
    decode_batch: int | None = None,
    catalog: PathLike | None = None,
    stream: bool | None = None,
    sample: str | float | None = None,
    seed: int = 0,
    threads: int | None = None,
    debug: bool = False,
    html: PathLike | None = None,
    progress: Progress | None = None,
    **read_options: Any,
) -> Result:
    """Analyze `trace`: one or more paths, an Arrow table or a Polars frame. The options are those of the command.

    `progress` is called with the number of finished and of all (policy, size) pairs, or past memory, rows to read.
    """
    trace = as_inputs(trace)
    rules = Rules(block_size, partial_block, hit_rule, warmup, ttl, retain, rate, object_size, phase, batch)
    choices = choose_policies(policy, rules)
    asked = None if sizes is None else [parse_size(size) for size in as_list(sizes)]
    entries = Catalog(catalog)
    node = Node.choose(entries, model, gpu, gpus, kv_dtype, weight_bits, gpu_price)
    hardware = Hardware.choose(entries, node, tier or "dram", backing, tier_price, decode_batch)
    for option, value in (("--target-tokens-per-s", target_tokens_per_s), ("--cpu-gb-s", cpu_gb_s)):
        if value is not None:
            require_positive(value, option)
    if asked == []:
        raise MrcError("give at least one size.")
    check_seed(seed)
    if html is not None:
        settings = [*filter(None, (model, catalog)), *(file for choice in choices for file in choice.own_files)]
        check_output(html, [*input_paths(trace), *settings])

    assumed = {"model_is_default": model is None, "seed": seed, "mrc_version": __version__}
    in_memory = [flag for flag, value in (("--nodes", nodes), ("--router", router)) if value is not None]
    in_memory += ["--phase"] * (phase != "all") + ["--batch"] * bool(batch) + ["--stream-dense"] * stream_dense
    in_memory += ["--context-tokens"] * (context_tokens is not None)
    run = seed, threads, debug, progress
    route = Route(
        trace, ReadOptions(**read_options), rules, choices, asked, hardware, entries, backing, *run, in_memory
    )
    if (document := route.analyze(stream, sample)) is not None:
        if model is not None and document["trace"]["kind"] == "object":
            document["warnings"].append(_MODEL_IS_UNUSED)
        return _result(document | {"assumptions": document["assumptions"] | assumed}, html)

    given = ModelOverrides(
        model is not None, gpus is not None, kv_dtype, weight_bits, object_size, context_tokens, stream_dense
    )
    workload, warnings, loop = open_workload(trace, read_options, rules, entries, node, given)
    require_sizes(loop, workload, has_counts=bool(asked) and all(size.unit != "bytes" for size in asked or ()))
    require_one_node(loop, nodes)
    if loop:
        hardware = loop_hardware(entries, loop, tier, backing, tier_price)
    runner = Runner(workload, rules.ttl_us, seed, debug=debug)
    split = None
    if nodes is not None or router is not None:
        from mrc.analysis.per_node import SplitRunner

        split = SplitRunner(runner, router or "round-robin", nodes, partial_block=partial_block)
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

    document = _Analysis(runner, pricing, rules, choices, capacities, split).run(threads, progress)
    document |= describe_weights(
        runner, loop, rules, choices, document["curves"], hardware.backing, cpu_gb_s, target_tokens_per_s
    )
    warnings += offload_warnings(document)
    document["assumptions"] |= assumed | ({"model_is_default": False} if loop else {})
    if model is not None and not isinstance(workload, PrefixWorkload) and not loop:
        warnings.append(_MODEL_IS_UNUSED)
    document["warnings"][:0] = warnings
    if html is not None:
        document["explorer"] = explore(runner, hardware) if hardware.nodes == 1 else None
    return _result(document | {"method": IN_MEMORY}, html)


def _result(document: dict[str, Any], html: PathLike | None) -> Result:
    result = Result(document)
    if html is not None:
        from mrc.report.analysis import write_html

        write_html(result, html)
    return result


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

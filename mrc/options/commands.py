"""All the options of each command."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from typing import Any

from mrc.errors import MrcError
from mrc.options.analysis import THREADS, AnalysisOptions, CacheOptions
from mrc.options.counting import MOST_TOKENS, SEED, ForwardPassOptions, RateOption
from mrc.options.generating import ANY_SEED, FACTOR, RecipeOptions, RecipeScaleOptions
from mrc.options.kinds import (
    OBJECT,
    SIZES,
    SWITCH,
    Kind,
    as_given,
    duration,
    inputs,
    listed,
    repeated,
    share,
    text,
    whole,
)
from mrc.options.policies import POLICY, POLICY_GRIDS, POLICY_NAMES, PolicyOption
from mrc.options.reading import ReadingOptions
from mrc.options.serving import (
    DEFAULT_GPU,
    ArrivalOptions,
    CatalogOption,
    FleetOptions,
    NodeOptions,
    ServiceOptions,
    SystemOption,
    WriteOption,
)
from mrc.options.structs import ListOption, Option, Options, option
from mrc.units import Size, as_list, parse_share, split_quantity

_INPUTS = (
    "Logs or traces in any supported format, read as one. chat=FILE gives its requests that class. From Python, also "
    "an Arrow table, a Polars frame, or a dict by class."
)
_MOST_CONFIDENCE, _MOST_BARE_DROP = 0.99, 0.25


def _percentage(value: Any, name: str) -> float:
    """A bare number above 1 can only be a percentage."""
    amount, unit = split_quantity(value) or (0, "?")
    return parse_share(f"{value}%" if amount > 1 and not unit else value, name)


def _observed(value: Any, name: str) -> float | tuple[str, ...]:
    """A share, or the files of scrapes."""
    is_share = isinstance(value, Number) or (isinstance(value, str) and re.fullmatch(r"[-+\d\s.,e%]*", value))
    return _percentage(value, name) if is_share else tuple(map(str, _several_files(value)))


def _several_files(value: Any) -> list[Any]:
    """A text names several with commas between them, unless a file has that very name."""
    if isinstance(value, str) and "," in value and not os.path.lexists(value):
        return list(as_list(value))
    return list(value) if isinstance(value, list | tuple) else [value]


def _points(value: Any, name: str) -> float:
    """Read as a share, a bare 1 or 0.5 would be a guard that never fails."""
    amount, unit = split_quantity(value) or (0, "?")
    if not unit and _MOST_BARE_DROP < amount <= 1:
        raise MrcError(f"{name} {value} may be points or a share. Write {value}% or {float(100 * amount):g}%.")
    return _percentage(value, name)


def _fitted_catalog(value: Any, name: str) -> str | None:
    """Empty where no file is named."""
    if isinstance(value, bool) or value == "":
        return None if value is False else ""
    path: str = text().read(value, name)
    if not path.lower().endswith(".toml"):
        raise MrcError(f"{name} names the catalog to write, which ends in .toml, not {path!r}. Give the log before it.")
    return path


def _table_file(value: Any, name: str) -> str:
    path: str = text().read(value, name)
    if not path.lower().endswith((".csv", ".parquet")):
        raise MrcError(f"{name} writes a file that ends in .csv or .parquet, not {path!r}.")
    return path


def _targets(value: Any, name: str) -> dict[str, float]:
    """Seconds by class, with `*` for all requests."""
    found: dict[str, float] = {}
    pairs = value.items() if isinstance(value, Mapping) else ()
    for class_name, limit in pairs or (item.rpartition("=")[::2] for item in listed("A=B").read(value, name)):
        if (class_name := str(class_name).strip() or "*") in found:
            raise MrcError(f"{name} has two targets for {'all requests' if class_name == '*' else class_name}.")
        found[class_name] = duration().read(limit, name)
    return found or {"*": duration().read(value, name)}


_TARGETS = Kind(_targets, "[CLASS=]T", repeats=True)


def _confidence(value: Any, name: str) -> float:
    if (chance := _percentage(value, name)) > _MOST_CONFIDENCE:
        raise MrcError(
            f"{name} can be at most {_MOST_CONFIDENCE:.0%}, not {value}: each step nearer 100% takes more replays."
        )
    return chance


def _scheduler_option() -> Any:
    text = "Run on this Dask cluster. From Python, also a cluster or a client."
    return option(as_given("ADDRESS"), text, default=None, default_text="local threads")


def _check_workers(threads: int | None, scheduler: Any) -> None:
    if threads and scheduler is not None:
        raise MrcError("--threads is for local runs: a cluster's workers have their own.")


class ReportOption(Options):
    html: Option[str | None] = option(text("FILE"), "Also write a report that opens offline.", default=None)

    @property
    def inputs_read(self) -> list[Any]:
        """What no output may replace."""
        raise NotImplementedError


class TraceCommand(ReportOption):
    trace: Option[Any] = option(inputs("TRACE..."), _INPUTS, kw_only=False, is_argument=True)

    @property
    def inputs_read(self) -> list[Any]:
        return [self.trace]


class ProgressOption(Options):
    progress: Option[Any] = option(OBJECT, "Called with the work done and the total, None if unknown.", default=None)


class OnlyModelOption(Options):
    section = "Reading logs"

    only_model: ListOption[str] = option(
        repeated("NAMES")._replace(metavar="LOGGED"),
        "Keep the requests of this logged model. It may have wildcards, and (none) is those that name none.",
        default=(),
    )


class AnalyzeOptions(TraceCommand, AnalysisOptions, ProgressOption):
    pass


class SimulateOptions(TraceCommand, ArrivalOptions, FleetOptions, OnlyModelOption):
    section = "Arrivals"

    tipping: Option[bool] = option(SWITCH, "Search for the load that saturates the fleet.", default=True)
    observed_hit_rate: Option[Any] = option(
        Kind(_observed, "SHARE|SCRAPES", "0% to 100%"),
        "What production hits, to explain the gap: a share, or a Prometheus scrape, or two with a comma between.",
        default=None,
    )
    requests_out: Option[str | None] = option(
        Kind(_table_file, "FILE.csv|FILE.parquet"), "Write each request's times, node and hits.", default=None
    )
    calibrate: Option[Any] = option(
        Kind(_fitted_catalog, "[FILE.toml]", bare=""),
        "Fit the engine to the log's own latencies, and write a file for --catalog.",
        default=None,
    )
    output: Option[str | None] = option(
        Kind(_fitted_catalog, "FILE.toml"), "Another place to name that file.", other_flags=("-o",), default=None
    )

    def check(self) -> None:
        super().check()
        if self.output and self.calibrate is None:
            raise MrcError("--output writes a fitted engine, so it needs --calibrate. Results go to --json or --html.")
        if self.output and self.calibrate not in ("", self.output):
            raise MrcError("--calibrate and --output name the same thing here, and they differ.")
        if self.untimed and self.calibrate is not None:
            raise MrcError("--calibrate fits latencies, and --untimed has none.")

    @property
    def inputs_read(self) -> list[Any]:
        scrapes = self.observed_hit_rate
        return [self.trace, *([scrapes] if isinstance(scrapes, tuple) else [])]

    @property
    def fitted_catalog(self) -> str | None:
        return self.output or self.calibrate or None


class DiagnoseOptions(TraceCommand, FleetOptions):
    show_text: Option[bool] = option(SWITCH, "Quote the part of the prompts that breaks sharing.", default=False)


_SIDE = Kind(lambda value, _: _several_files(value), has_labels=True)


class CompareOptions(ReportOption, FleetOptions):
    before: Option[Any] = option(
        _SIDE._replace(metavar="BEFORE"),
        "A log, a folder or a Prometheus scrape; or several logs, or two scrapes, in a list or between commas.",
        kw_only=False,
        is_argument=True,
    )
    after: Option[Any] = option(_SIDE._replace(metavar="AFTER"), "The same.", kw_only=False, is_argument=True)
    max_drop: Option[float | None] = option(
        share()._replace(read=_points), "Exit 1 if a hit ratio fell by more points, such as 5%.", default=None
    )

    @property
    def inputs_read(self) -> list[Any]:
        return [self.before, self.after]


class PlanOptions(TraceCommand, ServiceOptions, OnlyModelOption, ProgressOption):
    section = "Target and search"
    unlisted = (ForwardPassOptions,)

    ttft_p99_s: Option[Any] = option(
        _TARGETS,
        "The target for TTFT, of all requests or of a class, such as 8s or 8s,chat=2s.",
        alias="ttft_p99",
        default=None,
        default_text="the knee of the frontier, if there is no other target",
    )
    tpot_p99_s: Option[Any] = option(
        _TARGETS, "The target for TPOT, such as 50ms or chat=30ms.", alias="tpot_p99", default=None
    )
    confidence: Option[float] = option(
        Kind(_confidence, "SHARE", "0% to 99%"),
        "How surely the recommended fleet holds on other traffic of this kind.",
        default=0.9,
    )
    spare: Option[int] = option(whole(0, 1000), "It also holds with N nodes lost.", default=0)
    current: Option[str | None] = option(text("NAME|FILE"), "Your system, as the start and the baseline.", default=None)
    system: Option[Any] = option(OBJECT, "Ignored, with a warning. Give `current`.", default=None)
    vary: Option[Any] = option(
        listed(),
        "Change only these of nodes, gpu, gpus, attention-dp, expert-parallel, prefill-nodes, dram, nvme, pool, "
        "router, write, policy, ttl.",
        default=None,
        default_text="all but gpu and ttl; --nodes also keeps gpus and prefill-nodes",
    )
    nodes: ListOption[str] = option(
        listed("COUNTS"), "Fleet sizes to try, such as 2-8.", default=(), default_text="any"
    )
    prefill_nodes: ListOption[str] = option(
        listed("COUNTS"), "Numbers of nodes that only prefill to try, such as 0-4.", default=(), default_text="any"
    )
    allow_fp8_kv: Option[bool] = option(SWITCH, "Also try keeping the KV in fp8.", default=False)
    gpu: ListOption[str] = option(listed("NAMES|all"), "GPUs to try.", default=(), default_text=DEFAULT_GPU)
    tier: ListOption[str] = option(repeated("NAME=SIZES"), "Sizes to try, such as dram=0,768GiB,1.5TiB.", default=())
    router: ListOption[str] = option(listed(), "Routers to try.", default=(), default_text="those that engines ship")
    write: ListOption[str] = option(
        listed(), "Ways to fill a tier to try.", default=(), default_text="those of the engine"
    )
    policy: ListOption[str] = option(POLICY_NAMES, "Policies to try behind HBM.", default=(), default_text="lru")
    ttl: ListOption[str] = option(listed("TIMES"), "TTLs to try behind HBM, such as none,5m,1h.", default=())
    price: ListOption[str] = option(repeated("NAME=USD"), "A tier's rent per GB-month, such as dram=2.5.", default=())
    purchase: ListOption[str] = option(
        repeated("NAME=USD"), "The price per GB or GPU bought, such as dram=9,gpu=32000.", default=()
    )
    serve: ListOption[str] = option(
        repeated("LOGGED=MODEL"), "What serves a logged model, such as 'claude-*=deepseek-v3'.", default=()
    )
    exhaustive: Option[bool] = option(SWITCH, "Replay every fleet that could be cheaper.", default=False)
    trust: Option[bool] = option(SWITCH, "Test the plan under growth, faults and other prices.", default=True)
    threads: Option[int | None] = option(THREADS, "Fleets to replay at once.", default=None, default_text="all cores")
    scheduler: Option[Any] = _scheduler_option()

    def check(self) -> None:
        super().check()
        _check_workers(self.threads, self.scheduler)


class BillOptions(TraceCommand, ReadingOptions, CatalogOption, RateOption):
    section = "Provider and self-hosting"

    provider: Option[str | None] = option(
        text(), "Replay at this provider, such as bedrock or gemini.", default=None, default_text="each model's own"
    )
    model: Option[str | None] = option(
        text(),
        "Replay as this API model. It also prices requests that name none.",
        default=None,
        default_text="as logged",
    )
    long_context: Option[bool] = option(SWITCH, "Add the surcharges for long prompts.", default=True)
    self_host: Option[str | None] = option(text("MODEL"), "Compare with a planned fleet of this model.", default=None)
    gpu: ListOption[str] = option(
        listed("NAMES|all"), "GPUs to try for that fleet.", default=(), default_text=DEFAULT_GPU
    )
    ttft_p99_s: Option[Any] = option(_TARGETS, "Its target for TTFT, as in `plan`.", alias="ttft_p99", default=None)
    tpot_p99_s: Option[Any] = option(_TARGETS, "Its target for TPOT.", alias="tpot_p99", default=None)

    def check(self) -> None:
        super().check()
        if not self.self_host and (self.gpu or self.ttft_p99_s or self.tpot_p99_s):
            raise MrcError("--gpu, --ttft-p99 and --tpot-p99 describe a fleet, so they need --self-host MODEL.")


class CostOptions(NodeOptions, CatalogOption, SystemOption):
    section = "Calculator"

    context: Option[int] = option(whole(1, MOST_TOKENS), "The prompt length to price, in tokens.", default=8192)
    hits: ListOption[str] = option(
        listed("TIER=PERCENT,..."), "Each tier's share of accesses, for the effective latency.", default=()
    )
    calibrate: Option[str | None] = option(text("FILE"), "Fit the step time to a CSV of measured times.", default=None)
    output: Option[str | None] = option(
        text("FILE"), "Write the fitted GPUs as a file for --catalog.", other_flags=("-o",), default=None
    )

    def check(self) -> None:
        super().check()
        if self.output and not self.calibrate:
            raise MrcError("--output writes fitted GPUs, so it needs --calibrate.")


class ConvertOptions(ReadingOptions):
    section = "Cutting, scaling and writing"

    inputs: Option[Any] = option(inputs("INPUT..."), _INPUTS, kw_only=False, is_argument=True)
    output: Option[str | None] = option(
        text("FILE"), "The trace to write. --explain needs none.", default=None, other_flags=("-o",), kw_only=False
    )
    explain: Option[bool] = option(
        SWITCH, "Show the format, each column's source, what was left out, and the first rows.", default=False
    )
    to: Option[str | None] = option(
        text("parquet|mooncake|oracleGeneral"), "The output's format.", default=None, default_text="by its name"
    )
    export_block_size: Option[int | None] = option(whole(1, 2**31 - 1), "Tokens per block in an export.", default=None)
    start: Option[Any] = option(
        as_given("WHEN"), "Keep requests from 10m into the trace, or an ISO time.", default=None
    )
    end: Option[Any] = option(as_given("WHEN"), "Keep requests before this time.", default=None)
    tenant: ListOption[str] = option(listed(), "Keep these tenants.", default=())
    model: ListOption[str] = option(listed(), "Keep these models; of expert routing, whose it is.", default=())
    sample: Option[float | None] = option(share(1e-9), "Keep this share of the conversations.", default=None)
    scale: Option[float | None] = option(FACTOR, "Multiply the traffic by copying conversations.", default=None)
    seed: Option[int] = option(ANY_SEED, "For --sample and --scale.", default=0)
    block_size: Option[int | None] = option(whole(1, 2**31 - 1), "Another name for --source-block-size.", default=None)

    def check(self) -> None:
        super().check()
        if self.block_size and self.source_block_size not in (None, self.block_size):
            raise MrcError("--block-size and --source-block-size name the same thing here, and they differ.")


class SynthOptions(RecipeOptions):
    section = "Input and output"

    recipe: Option[Any] = option(
        as_given("[RECIPE]"),
        "A preset or a TOML file. From Python, also a mapping with the same keys.",
        kw_only=False,
        is_argument=True,
        default=None,
    )
    output: Option[str | None] = option(
        text("FILE"), "A trace (.parquet), or its recipe (.toml).", other_flags=("-o",), kw_only=False, default=None
    )
    like: Option[Any] = option(inputs("TRACE"), "Fit a recipe to a real trace.", default=None)
    save_recipe: Option[str | None] = option(text("FILE"), "Also write the recipe, options applied.", default=None)


class CellOptions(CacheOptions, WriteOption, ArrivalOptions, ServiceOptions, RecipeScaleOptions):
    section = "Shootout"

    tier: ListOption[str] = option(repeated("NAME[=SIZE]"), "Where one cache lies, or a system's tier.", default=())


def _entries(value: Any, name: str) -> tuple[Any, ...]:
    is_one = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
    if not (entries := (value,) if is_one else tuple(value)):
        raise MrcError(f"{name} is an empty list. Give at least one.")
    return entries


def _seeds(value: Any, name: str) -> tuple[int, ...]:
    """A single number is how many, counted from 0."""
    if isinstance(value, str | int) and len(as_list(value)) == 1:
        return tuple(range(whole(1, 10_000).read(value, f"{name}, as a count of seeds,")))
    return tuple(dict.fromkeys(SEED.read(str(seed), f"each of {name}") for seed in _entries(as_list(value), name)))


class SweepOptions(Options):
    """The lists that a shootout crosses with its traces. They are also the top keys of a spec file."""

    section = "Shootout"

    policies: ListOption[Any] = option(
        POLICY_GRIDS,
        "As for `analyze`, or grids such as 's3fifo:small={0.1,0.2}'.",
        alias="policy",
        default=(),
        default_text="lru,fifo,sieve,s3fifo,arc,opt",
    )
    sizes: ListOption[Size] = option(SIZES, "Such as 6553,1TiB,10%.", default=(), default_text="1%,3%,10%,30%")
    systems: ListOption[Any] = option(
        Kind(_entries, "NAMES", repeats=True),
        "Systems to replay through, or none for one cache.",
        alias="system",
        default=(),
        default_text="none",
    )
    seeds: ListOption[int] = option(
        Kind(_seeds, "N|LIST"), "How many seeds, or which, for recipes and policies.", default=()
    )


class ShootoutOptions(SweepOptions, CellOptions):
    section = "Shootout"

    traces: Option[Any] = option(
        as_given("TRACE...|SPEC.toml", repeats=True),
        "Logs, folders, URLs, presets or recipes, each its own trace. From Python, also tables, or a dict by name.",
        kw_only=False,
        is_argument=True,
    )
    out: Option[str] = option(text("DIR"), "A folder or URL for the results.", other_flags=("-o",), kw_only=False)
    scheduler: Option[Any] = _scheduler_option()
    threads: Option[int | None] = option(THREADS, "Cells to run at once.", default=None, default_text="all cores")
    figures: Option[str | None] = option(text("DIR"), "Also write PDF and SVG figures, with their data.", default=None)
    against: Option[str | None] = option(
        text("OLD"), "Exit 1 if a cell is worse than in this earlier folder or table.", default=None
    )
    tolerance: Option[float] = option(share(), "How much worse it may be.", default=0.0)
    progress: Option[Callable[[int, int, str], None] | None] = option(
        OBJECT, "Called with the cells done, their total, and a line on the last.", default=None
    )

    def check(self) -> None:
        super().check()
        _check_workers(self.threads, self.scheduler)
        if self.seeds and "seed" in self.given:
            raise MrcError("give seed or seeds, not both.")


class CheckPolicyOptions(Options):
    policy: PolicyOption = option(
        POLICY._replace(metavar="POLICY"), "Named as for `analyze`.", kw_only=False, is_argument=True
    )


class ListOptions(CatalogOption):
    what: Option[str] = option(
        text("policies|parts|formats|models|gpus|tiers|providers|systems|routers"),
        "The list.",
        kw_only=False,
        is_argument=True,
    )

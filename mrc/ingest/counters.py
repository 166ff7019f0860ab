"""Prometheus counters of vLLM and SGLang: sums over requests, and so one measured point and no trace."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mrc.errors import MrcError
from mrc.ingest.detection import is_scrape
from mrc.ingest.files.report import ReadReport, shown
from mrc.ingest.files.sources import open_sources
from mrc.ingest.options import ReadOptions
from mrc.ingest.paths import STDIN, expand, is_path, with_labels
from mrc.ingest.records.content import Content
from mrc.warnings import ResultWarning

_LIMITS = ResultWarning(
    "counters-only",
    "Counters give one point: the hits of this cache on this traffic. They cannot tell new text from evicted text, so "
    "they cannot say why tokens missed or what another size would hit, and they know no tenant or class. "
    "`mrc record` can.",
)
#: Collectors that forbid a colon write an underscore, and OpenMetrics may leave out `_total`.
_NAME = re.compile(r"(vllm|sglang)[:_](\w+?)(?:_total)?|(process_start_time_seconds)", re.IGNORECASE)
_STARTED = "process_start_time_seconds"
#: Hits and the tokens that they are a share of, best first.
_HITS: dict[str, list[tuple[tuple[str, ...], str]]] = {
    "vllm": [
        (("prompt_tokens_cached",), "prompt_tokens"),
        (("prefix_cache_hits", "external_prefix_cache_hits"), "prefix_cache_queries"),
        (("gpu_prefix_cache_hits",), "gpu_prefix_cache_queries"),
        (("prompt_tokens_cached_by_source",), "prompt_tokens"),
    ],
    "sglang": [(("cached_tokens",), "prompt_tokens")],
}
#: Counters are not read in one instant.
_MOST_HIT_RATIO = 1.01
_REQUESTS = ("request_success", "num_requests", "request_prompt_tokens_count")
_TIER_LABELS = {"prompt_tokens_cached_by_source": "source", "cached_tokens": "cache_source"}
_OWN_LABELS = {*_TIER_LABELS.values(), "is_streaming", "finished_reason"}
_READ = {name for forms in _HITS.values() for hits, total in forms for name in (*hits, total)}
_READ |= {*_REQUESTS, "generation_tokens"}

#: The engine, the counter and its labels.
_Series = tuple[str, str, frozenset[tuple[str, str]]]


class Scrape(NamedTuple):
    name: str
    values: dict[_Series, float]
    #: What says when the server started, by series. Equal values show one run of one server.
    starts: dict[_Series, float]
    time_s: float | None = None
    #: Its last line is a counter that was read, and has no line end.
    may_be_cut: bool = False


class Sums(NamedTuple):
    """None where the counter is absent."""

    requests: float | None
    input_tokens: float | None
    output_tokens: float | None
    hit_ratio: float | None


@dataclass(frozen=True)
class Counters:
    """What was counted between two scrapes, or from start-up to one."""

    last: Scrape
    first: Scrape | None = None

    def __post_init__(self) -> None:
        if self.first and (problem := self.last_after(self.first)):
            raise MrcError(
                f"{self.last.name} does not go on from {self.first.name}: {problem}. Give the earlier scrape of one "
                "server first. After a restart, give the later one alone."
            )

    def last_after(self, earlier: Scrape) -> str | None:
        """Why the last scrape cannot be a later one of the same run."""
        if any(self.last.starts.get(series, start) != start for series, start in earlier.starts.items()):
            return "the server started at another time"
        fallen = (series for series, value in earlier.values.items() if self.last.values.get(series, 0) < value)
        return next((f"{engine}:{name} is lower" for engine, name, _ in fallen), None)

    @property
    def name(self) -> str:
        return f"{self.first.name} to {self.last.name}" if self.first else self.last.name

    @property
    def warnings(self) -> list[ResultWarning]:
        cut = [scrape.name for scrape in (self.first, self.last) if scrape and scrape.may_be_cut]
        doubt = "the last counter has no line end, so its value may be cut off."
        return [*(ResultWarning("last-line-cut", f"{name}: {doubt}") for name in cut), _LIMITS]

    @property
    def duration_s(self) -> float | None:
        """Only a scrape whose samples have timestamps tells when it was taken."""
        from_s = self.first.time_s if self.first else min(self.last.starts.values(), default=None)
        return None if from_s is None or self.last.time_s is None else max(0.0, self.last.time_s - from_s) or None

    def _counted(self) -> dict[_Series, float]:
        earlier = self.first.values if self.first else {}
        return {series: value - earlier.get(series, 0) for series, value in self.last.values.items()}

    def total(self) -> Sums:
        sums = _sums(self._counted())
        if sums.hit_ratio is None:
            raise MrcError(f"{self.name}: no prompt tokens were counted, so there is no hit ratio.")
        if sums.hit_ratio > _MOST_HIT_RATIO:
            raise MrcError(f"{self.name}: there are more hits than prompt tokens, so some counters must be missing.")
        return sums

    def by_model(self) -> dict[str | None, Sums]:
        models: dict[str | None, dict[_Series, float]] = defaultdict(dict)
        for series, value in self._counted().items():
            models[dict(series[2]).get("model_name")][series] = value
        return {model: _sums(values) for model, values in models.items()}

    def hits_by_tier(self) -> dict[str, int]:
        """Under the engine's own names."""
        tiers = Counter[str]()
        for (_, name, labels), value in self._counted().items():
            if (tier := dict(labels).get(_TIER_LABELS.get(name, ""), "total")) != "total":
                tiers[tier] += round(value)
        return dict(+tiers)


def _by_replica(values: dict[_Series, float]) -> dict[tuple[str, Any], dict[str, float]]:
    """By the engine and the labels that all its counters have. Replicas may run versions with other counters."""
    replicas: dict[tuple[str, Any], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for (engine, name, labels), value in values.items():
        replicas[engine, frozenset(pair for pair in labels if pair[0] not in _OWN_LABELS)][name] += value
    return replicas


def _sums(values: dict[_Series, float]) -> Sums:
    replicas, hits, looked_up = _by_replica(values), 0.0, 0.0
    for (engine, _), counts in replicas.items():
        if form := _form(engine, set(counts)):
            hits, looked_up = hits + sum(counts.get(name, 0) for name in form[0]), looked_up + counts[form[1]]

    def summed(*names: str) -> float | None:
        found = [next((counts[name] for name in names if name in counts), None) for counts in replicas.values()]
        return None if None in found else sum(filter(None, found))

    inputs = summed("prompt_tokens", "prefix_cache_queries")
    return Sums(summed(*_REQUESTS), inputs, summed("generation_tokens"), hits / looked_up if looked_up else None)


def _form(engine: str, names: set[str]) -> tuple[tuple[str, ...], str] | None:
    """SGLang has no counter of hits until the first."""
    forms = (form for form in _HITS[engine] if form[1] in names and (form[0][0] in names or engine == "sglang"))
    return next(forms, None)


def read_counters(items: Sequence[Any]) -> Counters | None:
    """One scrape or two, each named or in a folder or pattern. None if the first file is no scrape."""
    given = [each.item for each in with_labels(items)]
    if not given or not all(is_path(item) and item != STDIN for item in given):
        return None
    paths = [path for item in given for path in expand(item)]
    # A pipe can be read only once, so it is left to be read as a log.
    if not paths[0].is_file() or not (first := _read_scrape(paths[0])):
        return None
    if len(paths) > 2:
        raise MrcError(
            f"{len(paths)} files were given from {paths[0]} on. Give one scrape, or a server's first and last."
        )
    if len(paths) == 1:
        return Counters(first)
    if not (last := _read_scrape(paths[1])):
        raise MrcError(f"{paths[0]} holds Prometheus counters and {paths[1]} does not.")
    return Counters(last, first)


def _lines_if_scrape(path: Path) -> tuple[list[tuple[int, str]], int | None]:
    """Its lines, and the number of the last if that has no end. A damaged file is left to the reader of logs."""
    with closing(open_sources(path, 0, None, lambda _: None)) as sources:
        try:
            content = Content(next(sources), ReadOptions(), ReadReport(skip_bad=False))
        except (StopIteration, MrcError):
            return [], None
        lines = content.text.lines() if is_scrape(content) else ()
        return [(number, line.decode(errors="replace").strip()) for number, line in lines], content.source.unended_line


def _read_scrape(path: Path) -> Scrape | None:
    from prometheus_client.parser import text_string_to_metric_families

    lines, unended = _lines_if_scrape(path)
    if not lines:
        return None
    scrape, times_s = Scrape(str(path), {}, {}), []
    for number, line in lines:
        if not (match := _NAME.fullmatch(re.split(r"[{\s]", line)[0])):
            continue
        engine, name = (match[1] or "").lower(), (match[2] or match[3]).lower()
        is_start = name in (_STARTED, "prompt_tokens_created")
        if not is_start and name not in _READ:
            continue
        try:
            (sample,) = (sample for family in text_string_to_metric_families(line) for sample in family.samples)
        except ValueError:
            sample = None
        if sample is None or not 0 <= sample.value < math.inf:
            raise MrcError(f"{path}, line {number}: {shown(line)} is not a counter and its value.")
        series, found = (engine, name, frozenset(sample.labels.items())), scrape.starts if is_start else scrape.values
        if series in found:
            raise MrcError(
                f"{path}, line {number}: {sample.name} is there twice with the same labels. Save each scrape in a "
                "file of its own; replicas in one file need a label that tells them apart."
            )
        found[series], scrape = float(sample.value), scrape._replace(may_be_cut=number == unended)
        times_s += [float(sample.timestamp)] if sample.timestamp else []
    _require_hits(scrape)
    # The parser takes timestamps for milliseconds, and OpenMetrics writes seconds.
    unit = 1000 if any(line == "# EOF" for _, line in lines) else 1
    return scrape._replace(time_s=unit * max(times_s) if times_s else None)


def _require_hits(scrape: Scrape) -> None:
    replicas = _by_replica(scrape.values)
    if not replicas or not all(_form(engine, set(counts)) for (engine, _), counts in replicas.items()):
        raise MrcError(
            f"{scrape.name}: these Prometheus counters have no hits of vLLM or SGLang for each set of labels, such as "
            "vllm:prefix_cache_hits_total or sglang:cached_tokens_total. SGLang needs --enable-metrics."
        )

"""Which format a file is in, and what to do about one that is in none."""

import json
import re
import shlex
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

from mrc.errors import MrcError
from mrc.ingest.fields import PROMPT_FIELDS
from mrc.ingest.files.report import BadRecordError, ReadReport, shown
from mrc.ingest.files.sources import DamagedFileError, open_sources
from mrc.ingest.options import ReadOptions
from mrc.ingest.records.content import Content
from mrc.ingest.records.survey import EACH, Survey
from mrc.ingest.registry import FORMATS, Format

_KV_EVENTS = re.compile(
    rb'("type"\s*:|\[)\s*"Block(Stored|Removed)"|"Block(Stored|Removed)"\s*:|^[^"\']*Block(Stored|Removed)\('
)
_METRICS = re.compile(
    rb"(?m)^# TYPE [\w:]+ (counter|gauge|histogram|summary|untyped)"
    rb"|^[ \t]*([\w:]+\{\w+=\"[^\n]*\}|(vllm|sglang)[:_]\w+_total)[ \t]+[\d.e+]+( \d+)?\s*$"
)
_LOG_REQUESTS = (
    "For a trace, use `mrc record`, or log the requests: in vLLM with --enable-log-requests --log-level DEBUG, in "
    "SGLang with --log-requests --log-requests-level 3."
)
_FILES_TO_JUDGE_BY = 20
_COUNTS = ("input_tokens", "cached_tokens", "cache_write_tokens")


def refuse_what_is_no_log(content: Content) -> None:
    head = content.head[:4096]
    if head.startswith(b"version https://git-lfs"):
        raise DamagedFileError(f"{content.name}: this is a Git LFS pointer, not the file. Get it with `git lfs pull`.")
    if is_scrape(content):
        raise DamagedFileError(
            f"{content.name}: these are Prometheus counters, which sum over requests and so are no trace. "
            f"`mrc compare` and `mrc simulate --observed-hit-rate` take them. {_LOG_REQUESTS}"
        )


def is_scrape(content: Content) -> bool:
    return not content.json_layout and bool(_METRICS.search(content.head[:4096]))


def detect(content: Content) -> Format:
    if _KV_EVENTS.search(content.head[:4096]) or (content.is_binary and b"BlockStored" in content.source.head[:4096]):
        raise MrcError(
            f"{content.name}: these are KV cache events. An engine sends one when it stores or removes a block and "
            f"none when it hits, so they cannot give a hit rate. {_LOG_REQUESTS}"
        )
    # Naming the key column says that the rows are accesses, whatever else they hold.
    if "key" in content.file.columns and not content.is_binary:
        return FORMATS["table"]
    for entry in FORMATS.values():
        if entry.reader().matches(content):
            return entry
    advice = "`mrc list formats` shows what mrc reads"
    if content.is_binary:
        is_pickle = re.match(rb"\x80[\x02-\x05]", content.source.head)
        what = "a Python pickle, which could run code, so mrc never loads one" if is_pickle else "binary"
        if not content.source.head.strip(b"\0"):
            what += ", and starts with NUL bytes alone. If a log follows them, take them out with `tr -d '\\000'`"
        raise DamagedFileError(f"{content.name}: unknown format: the file is {what}. {advice}; name one with --format.")
    if content.dialect and not content.dialect.has_header:
        first = shown(content.head.strip().partition(b"\n")[0])
        raise DamagedFileError(
            f"{content.name}, line 1: unknown format, starting {first}. If it is a table, say which column is which, "
            f"by name or position, such as --column key=url or --column key=2 --column size=3. "
            f"If each line is a key, give --format keys. {advice}."
        )
    if not content.sample.names:
        raise DamagedFileError(f"{content.name}: no requests or accesses were found.")
    header_line = content.dialect.first_line - 1 if content.dialect else content.sample.lines[0]
    raise DamagedFileError(
        f"{content.source.place(header_line)}: unknown format, with the fields {', '.join(content.sample.names[:20])}. "
        f"{advice}. {_mapping_advice(Survey(content.sample))}"
    )


def holds_histories(paths: list[Path], options: ReadOptions) -> bool:
    """Whether a folder's files, or an archive's, are an agent's histories. The largest that hold requests decide."""
    largest = sorted(paths, key=lambda path: (".json" not in path.name, -path.stat().st_size))
    files = (open_sources(path, 0, options.max_unpacked, lambda _: None) for path in largest if path.is_file())
    with suppress(MrcError), closing(source for sources in files for source in sources) as found:
        for source in islice(found, _FILES_TO_JUDGE_BY):
            if len(paths) == len(source.order) == 1:
                break
            with suppress(MrcError, BadRecordError, RecursionError):
                entry = detect(Content(source, options, ReadReport(skip_bad=True)))
                # Almost any note or index passes for one of these.
                if entry.name not in ("keys", "table", "prompts"):
                    return entry.reader().is_history
    return False


def _mapping_advice(survey: Survey) -> str:
    """Options that map every field which looks as if it matters, or a format file where rows must be picked out."""
    found = {field: path for field in list(survey.found) if (path := survey.best(field))}
    main = next((field for field in ("input_tokens", *PROMPT_FIELDS, "key") if field in found), None)
    # A single record that lists nothing is the summary of a run.
    if main is None or (len(survey.values(main)) == 1 and "total" in found[main].lower()):
        return "Say which is which, such as --column key=NAME, --column prompt=NAME or --column input_tokens=NAME."
    prompt = next((field for field in PROMPT_FIELDS if field in found), None)
    replies = ("system", "reply", "reply_tokens") if prompt in (None, "hashes") else ()
    unwanted = {*PROMPT_FIELDS, *replies, "key", "size", "parent"} - {prompt}
    found = {
        field: path
        for field, path in sorted(found.items())
        if (field in ("key", "size", "time") if main == "key" else field not in unwanted)
    }
    calls = survey.found[main][found[main]]
    if main == "input_tokens":
        parts = [field for field in _COUNTS[1:] if field in found]
        cached = [sum(float(survey.found[field][found[field]].get(row, 0)) for field in parts) for row in calls]
        if any(part > float(whole) for part, whole in zip(cached, calls.values(), strict=True)):
            found[main] = " + ".join(found[field] for field in (main, *parts))
    rows, _, call_path = found[main].partition(" + ")[0].partition(f"{EACH}.")
    if not call_path and len(calls) == len(survey.records):
        columns = (f"--column {shlex.quote(f'{field}={path}')}" for field, path in found.items())
        return f"Going by their names, give: {' '.join(columns)}"
    lines = [f"calls = {json.dumps(call_path or rows)}", "[fields]"]
    if call_path:
        lines.insert(0, f"rows = {json.dumps(rows)}")
        inner = f"{rows}{EACH}."
        found = {field: path.replace(inner, "") if inner in path else f"outer.{path}" for field, path in found.items()}
    lines += [f"{field} = {json.dumps(path)}" for field, path in found.items()]
    return "Going by their names, save these lines as ours.toml and give --format ours.toml:\n" + "\n".join(lines)

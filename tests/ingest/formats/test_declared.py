"""Every declared format, as it is written and with each of its fields dropped, renamed, nested or repeated."""

import itertools
import json
import random
import re

import pytest

import mrc
from mrc import MrcError
from mrc.ingest import FORMATS
from mrc.ingest.declaration import Declaration
from mrc.ingest.fields import field_named
from mrc.ingest.records.expressions import is_expected, sums
from tests.ingest.logs import codes, column, jsonl, read, reused
from tests.ingest.samples import CACHED, INPUT, OUTPUT, REUSED, SAMPLES, SENT_S

WITHOUT_COUNTS = {"aiperf-inputs", "sharegpt", "lmcache-agent", "swe-agent"}
WITHOUT_TIMES = {"aiperf-inputs", "sharegpt", "swe-agent", "openhands-sdk"}
WITHOUT_SHARING = {"openrouter", "azure", "burstgpt"}
WITH_CACHED = {"claude-code", "codex", "pi", "openhands", "openhands-sdk", "tracelab", "mini-swe-agent", "langfuse"}
WITH_CACHED |= {"bedrock", "openrouter", "openinference", "otel", "litellm", "claude-trace", "anthropic", "openai"}
WITH_CACHED |= {"mrc-record"}
#: A row without this field is one that the producer also writes, and which is no call.
LIKE_OTHER_ROWS = {("codex", "payload.info"), ("otel", "attributes"), ("openinference", "attributes")}
MUTATIONS = 20
each_format = pytest.mark.parametrize("name", SAMPLES)


def test_every_declared_format_has_a_sample():
    assert [name for name, entry in FORMATS.items() if entry.declared != Declaration()] == list(SAMPLES)


@each_format
def test_a_sample_is_detected_and_read_rightly(write, name):
    trace = read(write(jsonl(SAMPLES[name])))
    assert (trace.provenance.format, len(trace)) == (name, 3)
    assert set(codes(trace)) <= {"sharing-from-lengths", "sharing-from-text", "lengths-only", "times-from-pauses"}
    if name not in WITHOUT_COUNTS:
        assert column(trace, "input_tokens") == INPUT
        assert name == "lmcache" or column(trace, "output_tokens") == OUTPUT
    if name not in WITHOUT_TIMES:
        assert [time_s - column(trace, "time_s")[0] for time_s in column(trace, "time_s")] == SENT_S
    assert (column(trace, "cached_tokens") if trace.has("cached_tokens") else None) == (
        CACHED if name in WITH_CACHED else None
    )
    prompts = column(trace, "input_tokens")
    if name in WITHOUT_SHARING:
        assert reused(trace) == [0, 0, 0]
    elif "sharing-from-lengths" in codes(trace):
        assert reused(trace) == REUSED
    else:
        assert all(
            earlier <= hit < whole for earlier, hit, whole in zip(prompts, reused(trace)[1:], prompts[1:], strict=False)
        )


@each_format
def test_no_text_reaches_a_trace_or_its_explanation(write, tmp_path, name):
    result = mrc.convert(write(jsonl(SAMPLES[name])), tmp_path / "t.parquet", explain=True)
    assert "secret" not in f"{read(result.output).table.to_pylist()} {result.trace.provenance} {result.to_json()}"


def holders(value, path=()):
    """(path without list indices, the object that holds its last name) of each field, messages' own aside."""
    if isinstance(value, list):
        for item in value:
            yield from holders(item, path)
    elif isinstance(value, dict) and not ({"content", "value", "message.content"} & {*value} and len(value) == 2):
        for name, inner in value.items():
            yield (*path, name), value
            yield from holders(inner, (*path, name))


def dropped(holder, name):
    del holder[name]


def renamed(holder, name):
    holder[f"{name}_v2"] = holder.pop(name)


def nested(holder, name):
    holder["more"] = {name: holder.pop(name)}


def repeated(holder, name):
    holder[name.upper()] = holder[name]


def names_within(value):
    return {path[-1] for path, _ in holders(value)}


def is_right(trace, reference, *, is_never_logged):
    """A column may go, and with the replies may go their reuse. Without a field anywhere, it is just another log."""
    names = [name for name in ("input_tokens", "output_tokens", "cached_tokens", "time_s") if trace.has(name)]
    if len(trace) != len(reference) or is_never_logged:
        return len(trace) == len(reference)
    has_same_reuse = reused(trace) == pytest.approx(reused(reference), abs=max(OUTPUT) * 2)
    return has_same_reuse and all(
        reference.has(name) and column(trace, name) == column(reference, name) for name in names
    )


@each_format
@pytest.mark.parametrize("change", [dropped, renamed, nested, repeated])
def test_a_changed_field_is_harmless_or_named(write, name, change):
    reference, generator, silent = read(write(jsonl(SAMPLES[name]))), random.Random(name), set()
    declared = FORMATS[name].declared.fields.values()
    required = {terms[0].path.split(".")[-1] for text in filter(is_expected, declared) for terms in sums(text)[:1]}
    for path, is_everywhere in itertools.product(dict(holders(SAMPLES[name])), (True, False)):
        if not is_everywhere and (name, ".".join(path)) in LIKE_OTHER_ROWS:
            continue
        records = json.loads(json.dumps(SAMPLES[name]))
        places = [holder for other, holder in holders(records) if other == path]
        names = {*path[-1:], *names_within([holder[path[-1]] for holder in places])}
        for holder in places if is_everywhere else [generator.choice(places)]:
            change(holder, path[-1])
        try:
            trace = read(write(jsonl(records)), format=name)
        except MrcError as error:
            message = str(error)
        else:
            is_never_logged = change is dropped and (is_everywhere or len(places) == 1) and path[-1] not in required
            if is_right(trace, reference, is_never_logged=is_never_logged):
                continue
            message = " ".join(set(trace.provenance.warnings) - set(reference.provenance.warnings))
        # A message may give a field's usual name for the one that is gone, or name one inside a missing object.
        names |= set(filter(None, map(field_named, names)))
        if change is repeated or not any(re.search(rf"\b{re.escape(word)}", message) for word in names):
            silent.add((".".join(path), is_everywhere, message[-200:]))
    assert silent == set()


@each_format
def test_a_value_of_another_kind_is_read_or_refused(write, name):
    generator, refusals = random.Random(name), 0
    values = [None, True, -1, 2.5, 10**30, "", "x", "[", "\ud800", [], [[]], [None], [1, "a"], {}, {"role": 1}, [{}]]
    for _ in range(MUTATIONS):
        records = json.loads(json.dumps(SAMPLES[name]))
        for path, holder in generator.choices(list(holders(records)), k=2):
            holder[path[-1]] = generator.choice(values)
        try:
            assert len(read(write(jsonl(records)), skip_bad=generator.random() < 0.3)) > 0
        except MrcError:
            refusals += 1
    assert refusals < MUTATIONS or name == "sharegpt"

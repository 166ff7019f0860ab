import gzip
import json
from decimal import Decimal

import numpy as np
import pytest

import mrc
from tests.diagnosis.fleets import logged
from tests.traffic import by_name


def sample(name, value, time_ms="", **labels):
    spelled = ",".join(f'{label}="{text}"' for label, text in ({"model_name": "m"} | labels).items())
    return f"# TYPE {name} counter\n{name}{{{spelled}}} {float(value)} {time_ms}\n"


def vllm(prompt_tokens, hits, external=0, started=None, time_ms=""):
    """Two engines, which each count half."""
    counts = {"prompt_tokens": prompt_tokens, "prefix_cache_queries": prompt_tokens, "prefix_cache_hits": hits}
    counts |= {"external_prefix_cache_hits": external, "generation_tokens": prompt_tokens / 10}
    counts |= {"request_success": prompt_tokens / 1000}
    lines = [
        sample(f"vllm:{name}_total", count / 2, time_ms, engine=engine)
        for name, count in counts.items()
        for engine in "01"
    ]
    return "".join(lines) + (f"process_start_time_seconds {started}\n" if started else "")


def sglang(prompt_tokens, **hits):
    lines = [sample("sglang:prompt_tokens_total", prompt_tokens / 2, is_streaming=flag) for flag in ("true", "false")]
    return "".join(
        lines + [sample("sglang:cached_tokens_total", count, cache_source=tier) for tier, count in hits.items()]
    )


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(**texts):
        for name, text in texts.items():
            (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return list(texts)

    return write


@pytest.mark.parametrize(
    ("text", "hit_ratio"),
    [
        (vllm(20_000, 12_000, external=2_000), 0.7),
        (vllm(20_000, 12_000) + sample("vllm:prompt_tokens_cached_total", 5_000, engine="0"), 0.55),
        (vllm(20_000, 12_000).replace("vllm:prefix", "vllm:gpu_prefix"), 0.6),
        (vllm(20_000, 12_000).replace("vllm:", "vllm_").replace("\n", "\r\n"), 0.6),
        (gzip.compress(vllm(20_000, 12_000).encode()), 0.6),
        (vllm(20_000, 12_000).encode("utf-16"), 0.6),
        ("Tuesday\n\nvllm:prefix_cache_queries_total 2e4\nvllm:prefix_cache_hits_total 1e3\n", 0.05),
        (sglang(20_000, device=9_000, host=5_000), 0.7),
        (sglang(20_000), 0),
    ],
    ids=range(9),
)
def test_a_scrape_gives_its_hit_ratio(save, text, hit_ratio):
    result = mrc.compare(*save(a=text, b=text))
    assert (result.after["hit_ratio"], result.after["input_tokens"]) == (pytest.approx(hit_ratio), 20_000)
    assert result.warning_codes == ["counters-only"] and result.after["ceiling_hit_ratio"] is None


def test_two_scrapes_count_what_came_between(run, save):
    save(a=vllm(10_000, 9_000), b=vllm(50_000, 41_000, time_ms=10**12), c=vllm(90_000, 53_000, time_ms=10**12 + 20_000))
    result = json.loads(run("compare", "a,b", "b,c", "--max-drop", "10%", "--json", status=1).stdout)
    before, after = result["before"], result["after"]
    assert (before["hit_ratio"], after["hit_ratio"], result["split"][0]["unexplained"]) == pytest.approx(
        (0.8, 0.3, -0.5)
    )
    assert (before["requests_per_s"], after["requests_per_s"], after["mean_input_tokens"]) == (None, 2, 1000)
    assert after["usd_per_mtok"] > before["usd_per_mtok"] > 0
    assert mrc.compare(["a", "b"], "[bc]").to_dict() == result | {"max_drop": None, "passed": True}


def test_scrapes_of_one_run_are_told_from_those_of_two(save):
    def after(*starts):
        result = mrc.compare(*save(a=vllm(10_000, 8_000, started=starts[0]), b=vllm(20_000, 10_000, started=starts[1])))
        return result.after["hit_ratio"], result.warning_codes[:-1]

    assert after(1e9, 1e9) == (0.2, ["counters-of-one-run"])
    assert after(1e9, 2e9) == (0.5, [])
    assert after(None, None) == (0.5, ["counters-may-overlap"])


def test_tiers_and_models_are_listed_and_a_log_can_be_the_other_side(run, save):
    other = sample("sglang:prompt_tokens_total", 5_000, model_name="small")
    save(a=sglang(20_000, device=9_000, host=5_000) + other)
    result = mrc.compare("a", logged())
    assert result.before["hits_by_tier"] == {"device": 9_000, "host": 5_000} and result.basis == "reported_hit_ratio"
    assert by_name(result["groups"], "before_hit_ratio") == {"m": 0.7, "small": 0, "model-0": None, "model-1": None}
    assert "Hit tokens from host" in run("compare", "a", "a", "--html", "r.html").stdout
    assert "unlike-sources" in mrc.compare("a", logged().drop_columns("cached_tokens")).warning_codes


def test_a_scrape_that_ends_inside_a_counter_is_doubted(save):
    assert "last-line-cut" in mrc.compare(*save(a=vllm(20_000, 0), b=vllm(20_000, 0)[:-4])).warning_codes


@pytest.mark.parametrize("given", [np.float32(0.25), np.int64(25), Decimal("0.25")], ids=repr)
def test_a_number_of_any_type_is_an_observed_share_and_no_file(given):
    result = mrc.simulate(logged().slice(0, 50), untimed=True, observed_hit_rate=given)
    assert result.observed["hit_ratio"] == 0.25


def test_the_observed_hit_rate_may_be_counters(save):
    save(a=vllm(10_000, 9_000), b=vllm(50_000, 21_000))
    for given, hit_ratio in (("a", 0.9), ("a,b", 0.3), (["a", "b"], 0.3), ("30%", 0.3)):
        result = mrc.simulate(logged().slice(0, 50), untimed=True, observed_hit_rate=given)
        assert result.observed["hit_ratio"] == hit_ratio and ("counters-only" in result.warning_codes) == (
            given != "30%"
        )
    for given in ("high", save(c="a,b\n1,2\n")):
        with pytest.raises(mrc.MrcError, match="takes a share such as 35%, or Prometheus counters"):
            mrc.simulate(logged(), observed_hit_rate=given)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([vllm(20_000, 9_000), vllm(10_000, 9_000)], "prompt_tokens is lower. Give the earlier"),
        ([vllm(10_000, 0, started=1e9), vllm(20_000, 0, started=2e9)], "started at another time"),
        ([vllm(10_000, 0)] * 2, "no prompt tokens were counted"),
        ([vllm(10_000, 0)] * 3, "3 files were given"),
        ([vllm(10_000, 0) * 2], "there twice"),
        ([vllm(10_000, 0), "a,b\n1,2\n"], "does not"),
        ([sample("llamacpp:prompt_tokens_total", 5)], "no hits of vLLM or SGLang"),
        ([sample("vllm:prompt_tokens_total", 5)], "no hits of vLLM or SGLang"),
        ([vllm(10_000, 0).replace("5000.0", "5000,0")], "line 2: .* is not a counter"),
        ([vllm(10_000, 0).replace("5000.0", "NaN")], "line 2: .* is not a counter"),
        ([vllm(10_000, 20_000)], "more hits than prompt tokens"),
    ],
    ids=range(11),
)
def test_scrapes_that_give_no_sound_point_are_refused(save, texts, message):
    names = save(**dict(zip("abc", texts, strict=False)))
    with pytest.raises(mrc.MrcError, match=message):
        mrc.compare(names, names)

"""What a result says of its own error, and the scripts that fit and score the engines' constants."""

import importlib

import pytest

from mrc.catalog import Catalog
from mrc.catalog.lookup import built_in, built_in_engines
from mrc.pricing.accuracy import expected_error
from mrc.pricing.node import Node
from tests.conftest import ROOT

CATALOG = Catalog()


def error_of(model="llama-3.1-70b", gpu="h100", engine="vllm", ranks=1, gpus=8, weight_bits=None, **others):
    model = CATALOG.model(model).with_weight_bits(weight_bits) if weight_bits else CATALOG.model(model)
    return expected_error(Node(model, CATALOG.gpu(gpu), gpus, engine, attention_ranks=ranks), **others)


@pytest.mark.parametrize(
    ("fleet", "kind"),
    [
        ({"prompt_tokens": 4000}, (False, "tensor-parallel", "vllm")),
        ({"engine": "sglang"}, (False, "tensor-parallel", "sglang")),
        ({"model": "deepseek-v3", "gpu": "b200"}, (True, "tensor-parallel", "vllm")),
        ({"model": "deepseek-v3", "gpu": "b200", "ranks": 8}, (True, "attention-dp", "vllm")),
        ({"model": "deepseek-v3", "engine": "trtllm", "is_disaggregated": True}, (True, "disaggregated", "trtllm")),
    ],
)
def test_a_measured_fleet_quotes_the_errors_of_its_own_class(fleet, kind):
    classes = {(one["has_experts"], one["parallelism"], one["engine"]): one for one in built_in("accuracy")["classes"]}
    error, own = error_of(**fleet), classes[kind]
    assert error["is_measured"] and error["not_measured"] == []
    assert all(error[key] == own[key] for key in own if key.endswith("_error"))
    assert f"{own['rows']:,} runs" in error["summary"] and f"{own['tpot_median_error']:.0%} off" in error["summary"]


@pytest.mark.parametrize(
    ("fleet", "lacking"),
    [
        ({"gpu": "mi300x"}, "the mi300x"),
        ({"prompt_tokens": 100_000}, "prompts of 100,000 tokens"),
        ({"gpus": 32}, "32 GPUs a node"),
        ({"weight_bits": 2}, "2-bit weights"),
        ({"unmeasured": ["speculation"]}, "speculation"),
        ({"prompt_tokens": 20}, "prompts of 20 tokens"),
        ({"model": "deepseek-v3", "gpu": "b200", "ranks": 8, "engine": "sglang"}, "sglang"),
        ({"is_disaggregated": True}, "a dense model that is disaggregated"),
    ],
)
def test_any_other_fleet_says_what_was_not_measured_and_claims_no_error(fleet, lacking):
    error = error_of(**fleet)
    (difference,) = error["not_measured"]
    assert difference.startswith(lacking) and lacking in error["summary"]
    assert error["summary"].startswith("Nothing like this fleet was measured")
    assert (error["is_measured"], error["tpot_median_error"], error["ttft_p90_error"]) == (False, None, None)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module


def test_the_catalog_holds_what_the_fit_finds(shared, script):
    fit = script("fit_timing")
    fitted, keys = fit.fit_iterations([loop for _, loop in fit.closed_loops(shared / "data")]), [*fit.OWN, *fit.SHARED]
    for engine in built_in_engines():
        found = {key: getattr(fitted[engine.name], key) for key in keys}
        assert {key: getattr(engine, key) for key in keys} == pytest.approx(found, rel=0.05), (
            "run fit_timing.py --write"
        )


def test_the_fit_times_a_closed_loop_as_the_simulator_does(shared, script):
    fit, check, measured = map(script, ("fit_timing", "check_timing", "measured"))
    engines = {engine.name: engine for engine in built_in_engines()}
    replays, runs = measured.Replays(engines), filter(fit.is_fitted_to, measured.aiconfigurator(shared / "data"))
    runs = [run for run in runs if run.options["clients"] == 16][::40]
    estimates_s = fit.estimate(engines, fit.stacked([fit.Loop.of(run) for run in runs]))[0]
    simulated_s = [check.simulated(replays.requests(run), run.rows[0])["tpot"] for run in runs]
    assert len(runs) > 10 and list(estimates_s) == pytest.approx(simulated_s, rel=0.1)

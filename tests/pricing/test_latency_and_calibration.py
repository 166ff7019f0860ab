import json

import pytest
from msgspec.structs import replace

import mrc
from mrc import MrcError
from mrc.catalog import Catalog
from mrc.options.serving import NodeOptions
from mrc.pricing.calibration import Measurement, median_errors, predict
from mrc.pricing.measurements import read_measurements
from mrc.pricing.node import Node


def test_effective_latency_of_the_presets(run):
    def latency(system, hits):
        return json.loads(run("cost", "--system", system, "--hits", hits, "--json").stdout)

    cxl, swap = latency("cxl-four-tier", "hbm=97,cxl=2.7,nvme=0.3"), latency("pcie-swap", "hbm=85,dram=15")
    assert cxl["effective_latency_ns"] == 177.4 and cxl["latency_parts"][2]["part_ns"] == 75
    assert swap["effective_latency_ns"] == 2035
    assert latency("pcie-swap", "hbm=72,dram=28")["effective_latency_ns"] == 3712
    dram = swap["latency_parts"][1]
    assert dram["latency_ns"] / cxl["latency_parts"][1]["latency_ns"] == 65
    assert (dram["loaded_low_ns"], dram["loaded_high_ns"]) == (13_000 * 1.5 + 10_000, 13_000 * 3 + 150_000)


@pytest.mark.parametrize(
    ("hits", "reason"),
    [
        ("hbm=97,cxl=2", "sum to 99"),
        ("hbm=97,dram=3", "unknown tier"),
        ("hbm=50,hbm=50", "one percentage"),
        ("hbm=110,cxl=-10", "one percentage"),
    ],
)
def test_shares_that_make_no_sense_are_refused(hits, reason):
    with pytest.raises(MrcError, match=reason):
        mrc.cost(system="cxl-four-tier", hits=hits)


def test_calibration_recovers_a_known_engine_and_its_file_changes_other_commands(tmp_path):
    catalog = Catalog()
    truth = {
        "compute_efficiency": 0.4,
        "attention_efficiency": 0.3,
        "memory_efficiency": 0.5,
        "link_efficiency": 0.35,
        "layer_overhead_s": 2e-4,
    }
    shapes = [(gpus, batch, tokens) for gpus in (2, 4, 8) for batch in (1, 8) for tokens in (128, 2048, 32768)]
    rows = [Measurement(catalog.model("llama-3.1-70b"), *shape, 0, 0, 0, False) for shape in shapes]
    times_ms = predict(replace(catalog.gpu("h100"), **truth), rows) * 1000
    lines = [
        ";".join(map(str, [*shape, *times.round(5)])).replace(".", ",")
        for shape, times in zip(shapes, times_ms, strict=True)
    ]
    (tmp_path / "times.csv").write_text(
        "\r\n".join(["Our runs", "TP;Batch;Prompt Tokens;Prefill (ms);Decode (ms)", *lines]), "utf-16"
    )
    result = mrc.cost(calibrate=tmp_path / "times.csv", output=tmp_path / "fitted.toml")
    assert {key: result["calibration"][0][key] for key in truth} == pytest.approx(truth, rel=0.03)
    assert mrc.cost(catalog=tmp_path / "fitted.toml").prefill_s == result.prefill_s > 1.5 * mrc.cost().prefill_s


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("a,b\n1,2", "found no header"),
        ("prompt_tokens,prefill_ms\n512,fast", "line 2: prefill_ms is 'fast'"),
        ("prompt_tokens,prefill_ms\n512,3,5", "line 2: it has 3 cells"),
        ("prompt_tokens;prefill_ms\n512;1,234", "decimal comma or a thousands mark"),
        ("prompt_tokens,prefill_ms,gpu\n512,40,tpu", "tpu, which is not in the catalog"),
    ],
)
def test_a_faulty_table_of_timings_is_refused(tmp_path, text, reason):
    (tmp_path / "times.csv").write_text(text)
    with pytest.raises(MrcError, match=reason):
        mrc.cost(calibrate=tmp_path / "times.csv")


def test_calibrated_on_part_of_splitwise_the_rest_is_within_15_percent(shared):
    fits = mrc.cost(calibrate=shared / "data/gpu-timings/splitwise_perf_model.csv")["calibration"]
    assert [fit["gpu"] for fit in fits] == ["a100", "h100", "h100-pcap"]
    assert max(fit[f"held_out_{phase}_error"] for fit in fits for phase in ("prefill", "decode")) < 0.15


def test_the_defaults_are_near_current_engines_on_h100(shared):
    catalog, path = Catalog(), shared / "data/gpu-timings/aiconfigurator_silicon_sample.csv"
    ((gpu, rows),) = read_measurements(
        path, catalog, Node.choose(catalog, NodeOptions()), only_model=True, only_gpu=True
    )[0].items()
    assert max(median_errors(gpu, rows)) < 0.2

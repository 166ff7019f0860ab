import json
import re
import subprocess
import sys
import tomllib

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

import mrc
from mrc import MrcError
from mrc.fleet.setup import FleetSetup
from mrc.ingest import load
from mrc.options.serving import FleetOptions
from tests.conftest import ROOT
from tests.traffic import by_name, poisson_s, requests, simulated, unshared

TRUE = {"overhead_scale": 2.0, "memory_scale": 1.5, "compute_scale": 1.3, "request_s": 0.08}
FLEET = {"model": "llama-3.1-8b", "gpus": 1, "block_size": 512}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """What an engine with known constants would log, at a load that comes and goes."""
    catalog = tmp_path_factory.mktemp("true") / "true.toml"
    catalog.write_text("[engines.vllm]\n" + "".join(f"{key} = {value}\n" for key, value in TRUE.items()))
    random, count = np.random.default_rng(0), 240
    times_s = np.cumsum(np.diff(poisson_s(1, count), prepend=0) * np.tile(np.repeat([3, 0.4], 30), 4))
    lengths = np.rint(np.exp(random.uniform(4, 10, count))).astype(int)
    table = unshared(times_s, lengths, output_tokens=random.integers(20, 400, count))
    setup = FleetSetup(FleetOptions(catalog=catalog, **FLEET))
    times = setup.prepare(load(table)).run(setup.system).times
    e2e_s = times.end_s - times.arrival_s
    return table.append_column("ttft_s", [times.latency_s]).append_column("e2e_s", [e2e_s])


def test_known_constants_are_recovered_and_the_file_reproduces_the_run(log, tmp_path):
    (tmp_path / "own.toml").write_text("[gpus.h100]\nusd_per_hour = 1.5\n[engines.VLLM]\nmax_batch = 77")
    result = simulated(log, calibrate=tmp_path / "fit.toml", catalog=tmp_path / "own.toml", **FLEET)
    fit = result.calibration
    # One model's log hardly tells an iteration's fixed time from that of reading the weights.
    for key, error in (("memory_scale", 0.2), ("compute_scale", 0.1), ("request_s", 0.1)):
        assert fit["constants"][key] == pytest.approx(TRUE[key], rel=error)
    assert [row["measure"] for row in fit["errors"]] == ["ttft", "tpot", "e2e"]
    assert all(row["held_out_median_error"] < 0.03 and row["default_median_error"] > 0.2 for row in fit["errors"])
    again = simulated(log, catalog=tmp_path / "fit.toml", **FLEET)
    assert (again.ttft_p99_s, again.usd) == (result.ttft_p99_s, result.usd)
    assert tomllib.loads((tmp_path / "fit.toml").read_text())["engines"]["vllm"]["max_batch"] == 77


def test_the_second_half_is_held_out(log):
    slower = log["e2e_s"].to_numpy() * np.repeat([1, 3], len(log) // 2)
    whole = log.drop_columns("ttft_s")
    plain, changed = (
        simulated(table, calibrate=True, **FLEET)
        for table in (whole, whole.drop_columns("e2e_s").append_column("e2e_s", [slower]))
    )
    assert changed.calibration["constants"] == plain.calibration["constants"]
    assert by_name(changed.calibration["errors"], "held_out_mean_error", "measure") == {
        "e2e": pytest.approx(-2 / 3, abs=0.02)
    }
    assert set(changed["warning_codes"]) - set(plain["warning_codes"]) == {"poor-calibration"}


def test_the_log_is_fitted_as_it_was_sent(log):
    plain, closed = (simulated(log, calibrate=True, **options, **FLEET) for options in ({}, {"clients": 2}))
    assert closed.calibration == plain.calibration and closed.ttft_p99_s < plain.ttft_p99_s


def test_refused_requests_count_neither_in_the_fit_nor_in_its_error(log):
    rows = np.arange(len(log)) % 10 == 0
    long = unshared(log["time_s"].to_numpy()[rows], 2**20, output_tokens=9, ttft_s=[9.0] * 24, e2e_s=[9.5] * 24)
    mixed = pa.concat_tables([log, long.set_column(3, "path", requests(range(24), [[(999, 2**20)]] * 24)["path"])])
    errors = simulated(mixed, calibrate=True, max_context=50_000, **FLEET).calibration["errors"]
    assert all(row["requests"] == 120 and row["held_out_median_error"] < 0.03 for row in errors)


def test_an_engine_that_launches_its_kernels_sooner_is_matched(tmp_path):
    (tmp_path / "quick.toml").write_text("[engines.sglang]\nlaunch_s = 1e-4\nexpert_launch_s = 1e-4")
    (tmp_path / "slow.toml").write_text("[engines.sglang]\nlaunch_s = 5e-4\nexpert_launch_s = 2e-3")
    fleet = {"model": "qwen3-30b-a3b", "gpus": 2, "engine": "sglang"}
    trace = unshared(poisson_s(1, 60), np.random.default_rng(0).integers(50, 900, 60), output_tokens=30)
    served = simulated(trace, catalog=tmp_path / "quick.toml", **fleet).requests
    trace = trace.append_column("ttft_s", [served["ttft_s"].to_numpy()])
    trace = trace.append_column("e2e_s", [(served["end_s"] - served["sent_s"]).to_numpy()])
    ttft, *_ = simulated(trace, calibrate=True, catalog=tmp_path / "slow.toml", **fleet).calibration["errors"]
    assert ttft["default_median_error"] > 1 and ttft["held_out_median_error"] < 0.1


def test_real_logs_are_matched_to_a_tenth_in_their_second_half(shared):
    command = [sys.executable, ROOT / "scripts/check_calibration.py", "--data", shared / "data"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    whole_latency_errors = re.findall(r"to ([\d.]+)% \|$", printed, re.MULTILINE)
    assert len(whole_latency_errors) == 4 and max(map(float, whole_latency_errors)) < 10


def test_the_command_takes_a_csv_and_names_its_output_either_way(log, run, tmp_path):
    table = log.slice(0, 40).select(["time_s", "input_tokens", "output_tokens"])
    csv.write_csv(table.append_column("first", [log["ttft_s"].to_numpy()[:40] * 1000]), tmp_path / "log.csv")
    flags = ["simulate", tmp_path / "log.csv", "--column", "ttft_ms=first", "--no-tipping", "--model", "llama-3.1-8b"]
    assert "Median errors on the other 20: TTFT" in " ".join(
        run(*flags, "--calibrate", tmp_path / "a.toml").stdout.split()
    )
    document = json.loads(run(*flags, "--calibrate", "-o", tmp_path / "b.toml", "--json").stdout)
    assert document["calibration"]["output"] == str(tmp_path / "b.toml")
    assert (tmp_path / "a.toml").read_text() == (tmp_path / "b.toml").read_text()
    assert (
        "overwrite"
        in run(*flags, "--catalog", tmp_path / "a.toml", "--calibrate", tmp_path / "a.toml", status=2).stderr
    )


@pytest.mark.parametrize(
    ("trace", "options", "reason"),
    [
        (unshared(range(30), 64), {}, "this log has none"),
        (unshared(range(30), 64, ttft_s=[0.1] * 19 + [None] * 5 + [-1] * 6), {}, "only 19 scored requests"),
        (unshared(range(30), 64, ttft_s=[0.1] * 30).drop_columns("time_s"), {}, "times at which they were sent"),
        (pa.table({"key": [1, 2], "size_bytes": [9, 9]}), {}, "a log of requests"),
        (unshared(range(30), 64), {"untimed": True}, "--untimed has none"),
        (unshared(range(30), 64), {"calibrate": "timings.csv"}, "catalog to write"),
        (unshared(range(30), 64), {"calibrate": None, "output": "a.toml"}, "needs --calibrate"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(trace, options, reason):
    with pytest.raises(MrcError, match=reason):
        mrc.simulate(trace, **{"calibrate": True} | options)

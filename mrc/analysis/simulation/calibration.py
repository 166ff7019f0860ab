"""Fit an engine's constants to the latencies that it logged, by replaying the log."""

import copy
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from mrc.analysis.simulation.result import Calibration, CalibrationError
from mrc.catalog import Engine
from mrc.errors import MrcError
from mrc.files import atomic_output, read_toml
from mrc.fleet.latency import tpots_s
from mrc.fleet.layout import Layout
from mrc.fleet.setup import Simulator
from mrc.fleet.simulation import SimulationRun
from mrc.jit.arrays import Array
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.measurements import write_catalog
from mrc.pricing.node import Node
from mrc.progress import task
from mrc.results import ratio
from mrc.warnings import ResultWarning

#: Per request, NaN where unknown: `ttft`, `tpot` and `e2e`.
Latencies = dict[str, Array]

#: The keys of an engine that one fleet's log can settle, and their bounds.
_BOUNDS = {
    "overhead_scale": (0.01, 100.0),
    "memory_scale": (0.5, 20.0),
    "compute_scale": (0.3, 20.0),
    "sequence_s": (1e-7, 1e-2),
    "request_s": (1e-4, 10.0),
    "launch_s": (1e-6, 0.1),
}
_BOUNDS_WITH_EXPERTS = _BOUNDS | {"expert_launch_s": (1e-6, 0.1)}
_FEWEST_REQUESTS = 20
#: A replay cannot match single requests, so the fit compares groups, by prompt length and then by time.
_GROUPS_PER_AXIS, _LEAST_GROUP = 4, 5
#: Queues make the error flat far from its minimum, so the search starts from the best of these common factors.
_START_FACTORS = 0.5, 0.7, 1, 1.4, 2, 3, 5, 10
# In the logarithm of a constant. Iterations are discrete, so a smaller step would measure noise.
_STEP, _MOST_STEPS = 0.04, 15
# Errors beyond a tenth count less than squared. A weak pull to the catalog settles what the log leaves open.
_OUTLIER_SCALE, _PULL = 0.1, 0.01
_POOR_ERROR, _HIT_GAP = 0.25, 0.1
_REMEDY = "Check that the model, GPUs, nodes, router, --max-batch and --kv-tokens are those of the logged fleet."


def logged_latencies(workload: PrefixWorkload) -> Latencies:
    """Of the scored requests. Any two of the three times give the third."""
    trace, scored = workload.trace, workload.scored_steps
    ttft, tpot, e2e = (_positive(trace.numbers(name, np.float64, np.nan)) for name in ("ttft_s", "tpot_s", "e2e_s"))
    gaps = _positive(trace.numbers("output_tokens", np.float64) - 1)
    ttft = np.where(np.isnan(ttft), _positive(e2e - tpot * gaps), ttft)
    tpot = np.where(np.isnan(tpot), _positive((e2e - ttft) / gaps), tpot * (gaps / gaps))
    e2e = np.where(np.isnan(e2e), ttft + tpot * gaps, e2e if trace.has("output_tokens") else np.nan)
    return {"ttft": ttft[scored], "tpot": tpot[scored], "e2e": e2e[scored]}


def _positive(values: Array) -> Array:
    return np.where((values > 0) & np.isfinite(values), values, np.nan)


class Calibrator:
    def __init__(self, simulator: Simulator) -> None:
        workload, setup, origin = simulator.workload, simulator.setup, simulator.workload.trace.origin
        if not isinstance(workload, PrefixWorkload) or workload.time_us is None:
            raise MrcError(f"{origin}: --calibrate needs a log of requests with the times at which they were sent.")
        self._simulator, self._workload, self._logged = simulator, workload, logged_latencies(workload)
        node, scheduler = Node.choose(setup.catalog, setup.system), setup.system.scheduler
        self._default, self._bounds = node.engine_details, _BOUNDS_WITH_EXPERTS if node.model.experts else _BOUNDS
        # The engine's times are those of the traffic as it was sent, whatever that waited for.
        self._system = setup.system.changed(scheduler=scheduler.changed(arrivals="logged", clients=None))
        rows = np.flatnonzero(~np.isnan(list(self._logged.values())).all(axis=0))
        if not len(rows):
            raise MrcError(
                f"{origin}: --calibrate needs the engine's own ttft_s, or tpot_s or e2e_s with output lengths, and "
                "this log has none. Name a column with --column ttft_s=NAME or e2e_ms=NAME. --scale and --concurrency "
                "drop these times."
            )
        if len(rows) < _FEWEST_REQUESTS:
            raise MrcError(
                f"{origin}: only {len(rows)} scored requests have the engine's own times, and --calibrate takes "
                f"{_FEWEST_REQUESTS} or more."
            )
        self._fitted_rows, self._held_out_rows = np.array_split(rows, 2)

    def calibrate(self) -> tuple[Engine, Calibration, list[ResultWarning]]:
        engine = self._fit()
        before, after = self._replay(self._default), self._replay(engine)
        described = Calibration(
            engine=engine.name,
            fitted_requests=len(self._fitted_rows),
            held_out_requests=len(self._held_out_rows),
            constants={key: getattr(engine, key) for key in self._bounds},
            defaults={key: getattr(self._default, key) for key in self._bounds},
            errors=list(self._errors(_latencies(before), _latencies(after))),
            output=None,
        )
        return engine, described, [ResultWarning(*found) for found in self._doubts(described, after)]

    def _replay(self, engine: Engine) -> SimulationRun:
        setup = self._simulator.setup
        catalog = copy.copy(setup.catalog)
        catalog.engines = catalog.engines | {engine.name: engine}
        return SimulationRun(Layout(self._system, catalog, self._simulator.runner, setup.rules), timed=True)

    def _groups(self) -> list[tuple[str, Array]]:
        """A whole latency counts only where it cannot be split."""
        lengths, found = self._workload.steps.input_tokens[self._workload.scored_steps], []
        is_split = ~np.isnan(self._logged["ttft"])
        for name, logged in self._logged.items():
            rows = self._fitted_rows[~(np.isnan(logged) | (is_split & (name == "e2e")))[self._fitted_rows]]
            parts = int(np.clip(np.sqrt(len(rows) / _LEAST_GROUP), 1, _GROUPS_PER_AXIS))
            for alike in np.array_split(rows[np.argsort(lengths[rows], kind="stable")], parts):
                found += [(name, group) for group in np.array_split(np.sort(alike), parts) if len(group)]
        return found

    def _fit(self) -> Engine:
        """Later requests share batches with the fitted ones, so they are replayed too. Their times are not read."""
        from scipy.optimize import least_squares

        low, high = np.log(list(self._bounds.values())).T
        usual = np.clip(np.log([getattr(self._default, key) or 1e-9 for key in self._bounds]), low, high)
        groups, replays, known = self._groups(), count(1), {}

        def engine_at(logs: Array) -> Engine:
            values = (float(f"{value:.4g}") for value in np.exp(logs))
            return replace(self._default, **dict(zip(self._bounds, values, strict=True)))

        def residuals(logs: Array) -> Array:
            if (engine := engine_at(logs)) not in known:
                modelled = _latencies(self._replay(engine))
                errors = {name: np.nan_to_num(np.log(modelled[name] / self._logged[name])) for name in modelled}
                known[engine] = [errors[name][rows].mean() for name, rows in groups]
                advance(next(replays), None)
            return np.append(known[engine], _PULL * (logs - usual))

        def slopes(logs: Array) -> Array:
            steps = _STEP * np.eye(len(logs))
            return np.transpose([(residuals(logs + step) - residuals(logs - step)) / (2 * _STEP) for step in steps])

        with task("Replaying the log to fit it") as advance:
            starts = [np.clip(usual + np.log(factor), low, high) for factor in _START_FACTORS]
            start = min(starts, key=lambda logs: np.abs(residuals(logs)).sum())
            found = least_squares(
                lambda shift: residuals(start + shift),
                np.zeros_like(start),
                lambda shift: slopes(start + shift),
                bounds=(low - start - 1e-3, high - start + 1e-3),
                loss="soft_l1",
                f_scale=_OUTLIER_SCALE,
                max_nfev=_MOST_STEPS,
                xtol=1e-3,
                ftol=1e-3,
            )
        origin = Path(self._workload.trace.origin).name.encode(errors="replace").decode()
        source = f"{', '.join(self._bounds)}: fitted to the first half of {origin}; else {self._default.source}"
        return replace(engine_at(np.clip(start + found.x, low, high)), source=source)

    def _errors(self, before: Latencies, after: Latencies) -> Iterator[CalibrationError]:
        for name, logged in self._logged.items():
            rows = self._held_out_rows[~np.isnan(logged + before[name] + after[name])[self._held_out_rows]]
            if len(rows):
                real, default, fitted = logged[rows], before[name][rows], after[name][rows]
                yield CalibrationError(
                    measure=name,
                    requests=len(rows),
                    logged_mean_s=float(real.mean()),
                    default_mean_error=float(default.mean() / real.mean() - 1),
                    held_out_mean_error=float(fitted.mean() / real.mean() - 1),
                    default_median_error=float(np.median(np.abs(default / real - 1))),
                    held_out_median_error=float(np.median(np.abs(fitted / real - 1))),
                )

    def _doubts(self, found: Calibration, run: SimulationRun) -> Iterator[tuple[str, str]]:
        if not found["errors"]:
            raise MrcError(f"this fleet serves none of the later requests, so no fit can be checked. {_REMEDY}")
        if poor := [row["measure"].upper() for row in found["errors"] if row["held_out_median_error"] > _POOR_ERROR]:
            text = f"Most held-out requests are still over {_POOR_ERROR:.0%} off in {' and '.join(poor)}."
            yield "poor-calibration", f"{text} {_REMEDY}"
        scales = {key: value for key, value in found["constants"].items() if key.endswith("_scale")}
        if stuck := [key for key, value in scales.items() if np.isclose(value, self._bounds[key], rtol=0.02).any()]:
            yield "calibration-at-bound", f"The fit took {' and '.join(stuck)} as far as it may. {_REMEDY}"
        cached = self._workload.trace.numbers("cached_tokens", np.int64, -1)[run.scored]
        total = int(run.served.input_tokens[cached >= 0].sum())
        logged, replayed = (ratio(int(tokens[cached >= 0].sum()), total) or 0 for tokens in (cached, run.cached_tokens))
        if abs(logged - replayed) > _HIT_GAP:
            text = (
                f"The engine hit {logged:.0%} and the replay {replayed:.0%}, so the fit makes up for the difference "
                "with the speed of prefill. Describe the caches and the router first."
            )
            yield "calibrated-at-other-hits", text


def _latencies(run: SimulationRun) -> Latencies:
    assert run.times is not None
    times = run.times
    ttft, e2e = (np.where(run.is_served, time_s, np.nan) for time_s in (times.latency_s, times.end_s - times.arrival_s))
    return {"ttft": _positive(ttft), "tpot": _positive(tpots_s(run)), "e2e": e2e}


def write_calibrated(engine: Engine, output: str, catalog: str | None) -> None:
    """Only one catalog can be given, so the new one keeps all that `catalog` holds."""
    import tomlkit

    with atomic_output(output) as scratch:
        write_catalog([engine], scratch, [])
        if catalog is not None:
            tables = read_toml(catalog)
            others = {name: keys for name, keys in tables.get("engines", {}).items() if name.lower() != engine.name}
            scratch.write_text(tomlkit.dumps(tables | {"engines": others | read_toml(scratch)["engines"]}), "utf-8")

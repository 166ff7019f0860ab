"""Fit the engines' constants to measurements on real GPUs.

Usage: python scripts/fit_timing.py [--data FOLDER] [--write]

A fit takes thousands of evaluations, too many to simulate. So it times the mean batch of each of aiconfigurator's
closed loops with `StepTime`, and takes that batch from the row itself, by Little's law. Only the time of llm-d's
gateway comes from other tables. scripts/check_timing.py then scores the constants through the simulator.
"""

import argparse
from functools import cache
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import tomlkit
from measured import (
    REQUESTS_PER_CLIENT,
    Replays,
    aiconfigurator,
    llmd_offload,
    llmd_routing,
    node_of,
    shortest_share,
    states_its_workers,
)
from measuring import SHARED_DATA, print_table
from msgspec.structs import asdict, replace
from scipy.optimize import least_squares

import mrc.catalog
from mrc.catalog.lookup import built_in_engines
from mrc.options.serving import DEFAULT_ENGINE, ENGINES, SchedulerOptions
from mrc.pricing.step_parts import StepParts
from mrc.pricing.step_time import StepTime, attention_pairs

#: Where the search starts. Each engine has its own value of these.
OWN = {"overhead_scale": 1.0, "expert_overhead_s": 20e-6, "launch_s": 400e-6, "sequence_s": 15e-6}
#: These are of kernels and libraries that the engines share.
SHARED = {
    "fp4_gpu_overhead_share": 1.0,
    "kernel_s": 3e-6,
    "expert_launch_s": 400e-6,
    "collective_s": 3e-6,
    "remote_collective_s": 20e-6,
    "all_to_all_scale": 0.5,
    "memory_scale": 1.0,
    "exposed_share": 0.5,
    "fp8_share": 0.75,
    "fp4_share": 0.5,
    "widened_share": 0.5,
    "expert_passes": 10.0,
    "request_s": 0.015,
    "tokenize_s": 2e-6,
}
FITTED = [*OWN, *SHARED, "gateway_token_s"]
#: In logarithms. Errors beyond a tenth count about linearly, since some rows ran with settings that they do not state.
OUTLIER_SCALE = 0.1
#: A TTFT depends more on how the clients were started, so it counts less.
TTFT_WEIGHT = 0.3
#: The rows of one sweep share their errors. Pulls to the start and between engines keep a few sweeps from deciding.
PULL, ENGINE_PULL = 0.5, 0.7
#: A stage of a ladder with a longer mean TTFT is taken to queue, which hides the gateway's time.
LIGHT_TTFT_S = 0.5


def stacked(tuples):
    """Named tuples of numbers as one of arrays."""
    if not isinstance(tuples[0], tuple):
        return np.array(tuples, float)
    return type(tuples[0])(*map(stacked, zip(*tuples, strict=True)))


class Loop(NamedTuple):
    """The means of one closed loop. Counts are of one attention rank that decodes."""

    engine: int
    is_disaggregated: bool
    has_fixed_lengths: bool
    clients: float
    batch: float
    ttft_is_fitted: bool
    chunk_tokens: float
    prompt_tokens: float
    output_tokens: float
    tpot_s: float
    ttft_s: float
    parts: StepParts

    @classmethod
    def of(cls, run):
        row, node = run.rows[0], node_of(run)
        prompt_tokens, output_tokens = ((1 + shortest_share(row)) / 2 * int(row[key]) for key in ("isl", "osl"))
        tpot_s, ttft_s = float(row["tpot_ms"]) / 1e3, float(row["ttft_ms"]) / 1e3
        clients = run.options["clients"] / run.options.get("nodes", 1) / node.attention_ranks
        has_room = clients * (prompt_tokens + output_tokens) <= node.hbm_kv_tokens / node.attention_ranks
        is_disaggregated, has_fixed_lengths = row["mode"] == "disagg", shortest_share(row) == 1
        decodes_together = has_room and has_fixed_lengths and not node.engine_details.mixes_prefill
        batch = clients if decodes_together else clients / (1 + ttft_s / (tpot_s * output_tokens))
        # TTFT says little about an iteration where requests queue for KV or for a prefill node, or where the scheduler
        # is made to look for them seldom: InferenceX runs SGLang with a --scheduler-recv-interval of 10 or 30.
        ttft_is_fitted = has_room and not is_disaggregated and (node.engine != "sglang" or row["batch"] == "nvidia")
        kind = ENGINES.index(node.engine), is_disaggregated, has_fixed_lengths
        tokens = run.options.get("chunk_tokens", SchedulerOptions().chunk_tokens), prompt_tokens, output_tokens
        return cls(*kind, clients, batch, ttft_is_fitted, *tokens, tpot_s, ttft_s, StepParts.of(node))


def estimate(engines, loops):
    """The mean TPOT and TTFT of each loop."""
    tables, which = [asdict(engines[name]) for name in ENGINES], loops.engine.astype(int)
    numbers = [key for key, value in tables[0].items() if isinstance(value, int | float)]
    engine = SimpleNamespace(**{key: np.array([table[key] for table in tables], float)[which] for key in numbers})
    timing, prompt_tokens, ranks = StepTime.under(engine, loops.parts), loops.prompt_tokens, loops.parts.ranks
    context_tokens = prompt_tokens + loops.output_tokens / 2

    def prefill_s(prompts, decoding, node_prompts):
        """Whole prompts beside some decoding. One that is longer than a chunk counts as a single long iteration."""
        tokens, pairs = prompts * prompt_tokens, prompts * attention_pairs(0, prompt_tokens)
        node = decoding * ranks, node_prompts * prompt_tokens
        return timing.rank_s(decoding, prompts, tokens, pairs, decoding * context_tokens, *node)

    decode_s = timing.decode_s(context_tokens, np.maximum(1, loops.batch * ranks))
    # Clients start at once. With fixed lengths, those that shared a chunk end together, and so stay together.
    first = np.clip(loops.chunk_tokens / prompt_tokens, 1, np.maximum(1, loops.clients))
    prompts = np.where(loops.has_fixed_lengths, first, 1)
    node_prompts = np.where(loops.has_fixed_lengths, np.maximum(1, np.minimum(first, loops.clients) * ranks), 1)
    mixed_s = prefill_s(prompts, engine.mixes_prefill * np.maximum(0, loops.batch - prompts), node_prompts)
    stall_s = np.maximum(0, mixed_s - engine.mixes_prefill * decode_s)
    stalls = np.maximum(0, loops.batch * ranks / node_prompts - 1) * (1 - loops.is_disaggregated)
    # Where prompts go first, all clients of fixed lengths stay in one wave, and each waits for half of the others.
    is_wave = loops.has_fixed_lengths * (1 - engine.mixes_prefill)
    tpot_s = decode_s + stalls * (1 - is_wave / 2) * stall_s / loops.output_tokens
    wave_s = (np.maximum(1, loops.clients) / first + 1) / 2 * prefill_s(first, 0, first * ranks)
    # A prompt waits for half of the iteration under way, which is that of another prompt for a share of the time.
    stalled_share, overhead_s = 1 - decode_s / tpot_s, timing.request_s(prompt_tokens)
    waiting_s = (stalled_share * mixed_s + (1 - stalled_share) * decode_s * (loops.clients > 1)) / 2
    # Groups of fixed lengths end an iteration apart, so those that end before the first is back queue up behind it.
    groups = np.maximum(1, loops.clients) / first
    queued = np.minimum(groups - 1, 0.5 + overhead_s / decode_s)
    steady_s = mixed_s + np.where(
        loops.has_fixed_lengths, queued * (1 - (queued + 1) / groups / 2) * mixed_s, waiting_s
    )
    wave_share = np.where(is_wave, 1, 1 / REQUESTS_PER_CLIENT)
    return tpot_s, overhead_s + wave_share * wave_s + (1 - wave_share) * steady_s


def engines_with(logs):
    own, shared = np.exp(logs[: -len(SHARED)]).reshape(len(ENGINES), -1), np.exp(logs[-len(SHARED) :])
    built_in = {engine.name: engine for engine in built_in_engines()}
    return {
        name: replace(built_in[name], **dict(zip([*OWN, *SHARED], [*values.tolist(), *shared.tolist()], strict=True)))
        for name, values in zip(ENGINES, own, strict=True)
    }


def is_fitted_to(run):
    """Not ranks that both prefill and decode: their engines held prompts back, or their GPUs are miscounted."""
    return states_its_workers(run.rows[0]) and (run.rows[0]["mode"] == "disagg" or run.options["attention_dp"] == 1)


@cache
def closed_loops(data):
    """With the family of each."""
    return [(run.family, Loop.of(run)) for run in aiconfigurator(data) if is_fitted_to(run)]


def fit_iterations(loops):
    """The engines, by name, under which a list of loops comes closest."""
    loops, start = stacked(loops), np.log([*[*OWN.values()] * len(ENGINES), *SHARED.values()])
    ttft_weights = TTFT_WEIGHT * loops.ttft_is_fitted

    def residuals(logs):
        tpot_s, ttft_s = estimate(engines_with(logs), loops)
        errors = np.append(np.log(tpot_s / loops.tpot_s), ttft_weights * np.log(ttft_s / loops.ttft_s))
        own = logs[: -len(SHARED)].reshape(len(ENGINES), -1)
        pulls = PULL * (logs - start), ENGINE_PULL * (own - own.mean(axis=0)).ravel()
        return np.concatenate([errors / (1 + (errors / OUTLIER_SCALE) ** 2) ** 0.25, *pulls])

    return engines_with(least_squares(residuals, start, ftol=1e-4).x)


def fit_gateway(engines, ladders):
    """The median of what TTFT still lacks for each prompt token, in the quickest stage of each ladder."""
    replays, lacking_s = Replays({name: replace(one, gateway_token_s=0) for name, one in engines.items()}), []
    for run in ladders:
        ttft_s, stage = min((float(row["ttft_mean_s"]), stage) for stage, row in enumerate(run.rows))
        if ttft_s < LIGHT_TTFT_S and run.options["router"].startswith("llm-d"):
            requests = replays.requests(run).filter(stage=stage)
            lacking_s.append((ttft_s - requests["ttft_s"].mean()) / requests["input_tokens"].mean())
    return {name: replace(one, gateway_token_s=max(0.0, median(lacking_s))) for name, one in engines.items()}


def fit(data, without=None):
    """The engines, by name, fitted to all model families or to all but one."""
    engines = fit_iterations([loop for family, loop in closed_loops(data) if family != without])
    return fit_gateway(engines, [run for run in (*llmd_offload(data), *llmd_routing(data)) if run.family != without])


def write(engines):
    path = Path(mrc.catalog.__file__).with_name("engines.toml")
    document = tomlkit.parse(path.read_text())
    for name, engine in engines.items():
        for key in FITTED if name == DEFAULT_ENGINE else OWN:
            document["engines"][name][key] = float(f"{getattr(engine, key):.3g}")
    path.write_text(tomlkit.dumps(document))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=SHARED_DATA)
    parser.add_argument("--write", action="store_true", help="replace the constants in mrc/catalog/engines.toml")
    arguments = parser.parse_args()
    engines = fit(arguments.data)
    rows = [[key, *(f"{getattr(engines[name], key):.3g}" for name in ENGINES)] for key in FITTED]
    print_table(["Constant", *ENGINES], rows)
    if arguments.write:
        write(engines)


if __name__ == "__main__":
    main()

"""The tables of measurements on real GPUs, as runs of `mrc simulate`. Its README says what the rows mean.

Everything that a source leaves open is settled here, once for the checks and the fit.
"""

import csv
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
import tomlkit

import mrc
from mrc.catalog import Catalog
from mrc.options.serving import DEFAULT_ENGINE, NodeOptions
from mrc.pricing.node import Node
from mrc.trace import path_column

LLAMA_8B, LLAMA_70B, LLAMA_70B_FP8 = (
    "meta-llama/Meta-Llama-3.1-8B",
    "meta-llama/Meta-Llama-3.1-70B",
    "nvidia/Llama-3.1-70B-Instruct-FP8",
)
CATALOG = Catalog()
GPUS = {"RTX4090": "rtx-4090", "RTXPRO6000": "rtx-pro-6000"}
#: By a part of the measured model's name: its checkpoint in each precision, or one of the same shape.
CHECKPOINTS = {
    "MiniMax-M2.5": {"fp8": "MiniMaxAI/MiniMax-M2.5", "fp4": "nvidia/MiniMax-M2.5-NVFP4"},
    "Qwen3-235B": {"fp8": "Qwen/Qwen3-235B-A22B-FP8"},
    "Qwen3-32B": {"bf16": "Qwen/Qwen3-32B", "fp8": "Qwen/Qwen3-32B-FP8"},
    "Qwen3-30B": {"bf16": "Qwen/Qwen3-30B-A3B"},
    "Qwen3.5-397B": {"bf16": "Qwen/Qwen3.5-397B-A17B", "fp4": "nvidia/Qwen3.5-397B-A17B-NVFP4"},
    "DeepSeek": {"fp8": "deepseek-ai/DeepSeek-R1", "fp4": "nvidia/DeepSeek-V3.1-NVFP4"},
    "Llama-3.1-70B": {"bf16": LLAMA_70B, "fp8": LLAMA_70B_FP8},
    "Llama-3.1-8B": {"bf16": LLAMA_8B},
    "Kimi-K2.5": {"int4": "moonshotai/Kimi-K2.5", "fp4": "nvidia/Kimi-K2.5-NVFP4"},
    # Its experts ship in four bits, whatever a row calls the precision.
    "gpt-oss-120b": dict.fromkeys(("mxfp4", "fp4", "fp8"), "openai/gpt-oss-120b"),
    "GLM-5": {"fp8": "zai-org/GLM-5-FP8", "fp4": "nvidia/GLM-5-NVFP4"},
}
#: Where there is no config of that precision.
WEIGHT_BITS = {"fp8": 8, "fp4": 4.5}
#: Some rows give these a single GPU, which their weights alone exceed, so the count is wrong.
NOT_ON_ONE_GPU = {("Qwen/Qwen3-235B-A22B-FP8", "h200"), ("deepseek-ai/DeepSeek-R1", "gb200")}
#: What is held out together. Qwen3 is dense and MoE.
FAMILIES = ("Llama", "Qwen3-", "Qwen3.5", "DeepSeek", "Kimi", "GLM", "MiniMax", "gpt-oss")

REQUESTS_PER_CLIENT, SHORTEST_SHARE = 10, 0.8
#: Disaggregated fleets with more clients would take most of the check's time, so each client sends fewer requests.
_MANY_CLIENTS, _FEWER_REQUESTS = 512, 3
#: aiconfigurator's generator (rule_plugin/benchmark) limits an iteration of vLLM or TensorRT-LLM to a prompt and these.
_NVIDIA_SPARE_TOKENS = 1500
#: As the sources' own configurations have them. `default` guesses the caches from the first 256 blocks of its history.
_SCORERS = "llm-d:prefix=2:queue=1:kv_use=1"
ROUTERS = {
    "precise": _SCORERS,
    "default": f"{_SCORERS}:estimate_tokens=4096",
    "load": "llm-d:prefix=0:queue=1:kv_use=1",
    "random": "random",
}
_OFFLOAD_ROUTER = f"{_SCORERS}:estimate_tokens=40000:estimate_history_tokens=1312000"
DAY_ROUNDS, _AMPLE_PREFILL_REPLICAS = 4, 16
#: A stage near saturation depends on its random arrivals, so its figures are means over several.
_LADDER_DRAWS = 5
#: Long enough for any stage to drain.
_STAGE_GAP_S = 3600
#: The table leaves out the first, and contradicts its own throughput with the second.
_GPT_OSS_DRAM_GIB, _GPT_OSS_OUTPUT_TOKENS = "100", "400"


class Run(NamedTuple):
    """One replay, and the measured rows that it stands for: several if they are stages of a ladder."""

    table: str
    rows: list[dict]
    #: Keywords of `mrc.simulate`.
    options: dict
    #: Each makes one draw of the trace. Its column `stage` is the position in `rows`, or -1 in a warm-up.
    traces: list[Callable[[], pa.Table]]

    @property
    def family(self):
        return next(name.rstrip("-") for name in FAMILIES if name in self.rows[0]["model"])


def node_of(run):
    """One that decodes."""
    return _chosen(**{key: value for key, value in run.options.items() if key in NodeOptions().to_dict()})


@cache
def _chosen(**options):
    return Node.choose(CATALOG, NodeOptions(**options))


def as_toml(value):
    """TOML has no null."""
    value = msgspec.to_builtins(value)
    if isinstance(value, dict):
        return {key: as_toml(item) for key, item in value.items() if item is not None}
    return [as_toml(item) for item in value] if isinstance(value, list | tuple) else value


class Replays:
    """`mrc.simulate` under some engines, by name."""

    def __init__(self, engines):
        self._engines, self._folder, self._catalog = engines, TemporaryDirectory(), cache(self._write_catalog)

    def _write_catalog(self, config):
        """It holds the model too, which is quicker to read than a config."""
        tables = as_toml({"engines": self._engines, "models": {"measured": CATALOG.model(config)}})
        for section in tables.values():
            for table in section.values():
                del table["name"]
        path = Path(self._folder.name, f"{Path(config).name}.toml")
        path.write_text(tomlkit.dumps(tables))
        return path

    def requests(self, run):
        options, draws = run.options | {"model": "measured", "catalog": self._catalog(run.options["model"])}, []
        for draw, trace in enumerate(make() for make in run.traces):
            requests = mrc.simulate(trace, **options, tipping=False).requests
            draws.append(requests.with_columns(stage=trace["stage"].to_numpy(), draw=draw))
        return pl.concat(draws).with_columns(e2e_s=pl.col("end_s") - pl.col("sent_s"))


def read(data, name):
    with (data / "measured" / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def config_of(data, model):
    """`model` is of the catalog, or a Hugging Face name."""
    return str(data / "model-configs" / model.replace("/", "--")) if "/" in model else model


def checkpoint(row):
    known, precision = next(value for key, value in CHECKPOINTS.items() if key in row["model"]), row["precision"]
    if precision in known:
        return {"model": known[precision]}
    return {"model": next(iter(known.values())), "weight_bits": WEIGHT_BITS[precision]}


def gpu_of(row):
    return GPUS.get(row["gpu"], row["gpu"].lower().removesuffix("_sxm"))


def engine_of(row):
    return row["engine"].split()[0]


def _node(data, row):
    """KV has the checkpoint's precision, or fp8 in the rows for which the README assumes so."""
    options = checkpoint(row) | {"engine": engine_of(row), "gpu": gpu_of(row)}
    options["model"] = config_of(data, options["model"])
    if row["precision"] != "bf16" and (options["engine"] == "trtllm" or "70B" in row["model"]):
        options["kv_dtype"] = "fp8"
    if tokens := row.get("kv_tokens_per_replica") or row.get("kv_tokens"):
        options["kv_tokens"] = round(float(tokens))
    return options


def _trace(time_s, paths, output_tokens, stage=0):
    """`paths` has the shape (requests, entries, 2), or is a list of such rows."""
    offsets = np.cumsum([0, *map(len, paths)])
    chains, tokens = np.concatenate(paths).astype(np.int64).T
    columns = {"time_s": time_s, "output_tokens": output_tokens, "stage": stage}
    return pa.table(
        {name: np.broadcast_to(values, len(paths)).copy() for name, values in columns.items()}
        | {
            "input_tokens": np.add.reduceat(tokens, offsets[:-1]),
            "path": path_column(offsets, chains.copy(), tokens.copy()),
        }
    )


def _unshared(time_s, input_tokens, output_tokens):
    return _trace(time_s, np.stack([np.arange(len(input_tokens)), input_tokens], axis=1)[:, None], output_tokens)


def shortest_share(row):
    """Of the labelled lengths. All batches but NVIDIA's own come from InferenceX."""
    return 1.0 if row["batch"] == "nvidia" else SHORTEST_SHARE


def _closed_loop(row):
    random, clients = np.random.default_rng(0), int(row["concurrency"])
    count = clients * (_FEWER_REQUESTS if row["mode"] == "disagg" and clients > _MANY_CLIENTS else REQUESTS_PER_CLIENT)
    inputs, outputs = (
        random.integers(int(shortest_share(row) * int(row[key])), int(row[key]), count, endpoint=True)
        for key in ("isl", "osl")
    )
    return _unshared(0.0, inputs, outputs)


def _parallelism(row, role=""):
    ranks = int(row[f"{role}attention_dp_size"])
    gpus = int(row[f"{role}tp_size"]) * ranks
    return {"gpus": gpus, "attention_dp": ranks, "expert_parallel": max(1, int(row[f"{role}moe_ep_size"]))}


def states_its_workers(row):
    return row["mode"] != "disagg" or bool(row["decode_num_workers"])


def aiconfigurator(data):
    """Without the rows that the README leaves out, and seven that give no load. Unstated workers count as one."""
    for row in read(data, "aiconfigurator"):
        if row["doubt"] or not row["concurrency"]:
            continue
        options = _node(data, row) | {"clients": int(row["concurrency"])}
        if row["mode"] == "disagg":
            options |= _parallelism(row, "decode_") | {"nodes": int(row["decode_num_workers"] or 1)}
            options |= {f"prefill_{key}": value for key, value in _parallelism(row, "prefill_").items()}
            options["prefill_nodes"] = int(row["prefill_num_workers"] or 1)
        else:
            options |= _parallelism(row)
            if row["batch"] == "nvidia" and options["engine"] != "sglang":
                options["chunk_tokens"] = int(row["isl"]) + _NVIDIA_SPARE_TOKENS
        is_on_one_gpu = 1 in (options["gpus"], options.get("prefill_gpus"))
        if not (is_on_one_gpu and (row["model"], options["gpu"]) in NOT_ON_ONE_GPU):
            yield Run("aiconfigurator", [row], options, [partial(_closed_loop, row)])


def _draws(rows):
    return [partial(_ladder, rows, seed) for seed in range(_LADDER_DRAWS)]


def _ladder(rows, seed):
    first, random = rows[0], np.random.default_rng(seed)
    groups, each = int(first["groups"]), int(first["prompts_per_group"])
    prompts = random.permutation(groups * each)
    stages = [(-1, first["warmup_rate"], first["warmup_s"])] if "warmup_s" in first else []
    stages += [(stage, row["rate"], row["duration_s"]) for stage, row in enumerate(rows)]
    times_s, sent, labels = [], [], []
    for position, (stage, rate, duration_s) in enumerate(stages):
        count = int(rate) * int(duration_s)
        times_s.append(position * _STAGE_GAP_S + np.sort(random.uniform(0, int(duration_s), count)))
        sent.append(np.resize(prompts, count))
        labels.append(np.full(count, stage))
    lengths = int(first["prefix_tokens"]), int(first["question_tokens"])
    paths = [[(prompt // each, lengths[0]), (groups + prompt, lengths[1])] for prompt in np.concatenate(sent)]
    return _trace(np.concatenate(times_s), paths, int(first["output_tokens"]), np.concatenate(labels))


def _ladders(data, table, key):
    ladders = defaultdict(list)
    for row in read(data, table):
        ladders[row["experiment"], row[key]].append(row)
    for rows in ladders.values():
        yield rows, _node(data, rows[0]) | {"nodes": int(rows[0]["replicas"]), "gpus": int(rows[0]["tp"])}


def llmd_offload(data):
    """SGLang's --hicache-size, which the table gives, is in GB for each GPU."""
    for rows, options in _ladders(data, "llmd_offload", "offload"):
        if "gpt-oss" in rows[0]["model"]:
            rows[0] |= {"dram_gib_per_replica": _GPT_OSS_DRAM_GIB, "output_tokens": _GPT_OSS_OUTPUT_TOKENS}
        if rows[0]["offload"] == "True":
            dram = float(rows[0]["dram_gib_per_replica"])
            options["tier"] = (
                f"dram={dram * options['gpus']:g}GB" if options["engine"] == "sglang" else f"dram={dram:g}GiB"
            )
        yield Run("llmd_offload", rows, options | {"router": _OFFLOAD_ROUTER}, _draws(rows))


def llmd_routing(data):
    for rows, options in _ladders(data, "llmd_routing", "router"):
        yield Run("llmd_routing", rows, options | {"router": ROUTERS[rows[0]["router"]]}, _draws(rows))


def _logged(data, run):
    requests, paths = [row for row in read(data, "llmservingsim_requests") if row["run"] == run], []
    for chain, request in enumerate(requests):
        path, shared_tokens = [], 16 * int(request["shared_blocks"])
        for other, tokens in paths[int(float(request["shared_with"]))] if shared_tokens else []:
            if taken := min(tokens, shared_tokens - sum(used for _, used in path)):
                path.append((other, taken))
        own_tokens = int(request["input_tokens"]) - sum(used for _, used in path)
        paths.append(path + [(chain, own_tokens)] * bool(own_tokens))
    return _trace([float(row["arrival_s"]) for row in requests], paths, [int(row["output_tokens"]) for row in requests])


def llmservingsim(data):
    for row in read(data, "llmservingsim_runs"):
        gpus = int(row["tp"]) * int(row["dp"])
        options = _node(data, row) | {"gpus": gpus, "attention_dp": int(row["dp"]), "block_size": 16}
        options |= {"max_batch": int(row["max_num_seqs"]), "chunk_tokens": int(row["max_batched_tokens"])}
        options["expert_parallel"] = gpus if row["expert_parallel"] == "True" else 1
        yield Run("llmservingsim", [row], options, [partial(_logged, data, row["run"])])


def _day_requests(day, count, *, has_replies):
    """Lengths that give the day's ratio of input to output, and its mean KV. They vary, so clients drift apart."""
    random, input_ratio = np.random.default_rng(0), float(day["input_tokens"]) / float(day["output_tokens"])
    output_tokens = float(day["mean_kv_tokens"]) / (input_ratio + 1 / 2)
    input_tokens, hit_rate = input_ratio * output_tokens, float(day["hit_rate"])
    replies, questions = (
        (mean * random.uniform(0.5, 1.5, count)).astype(int) for mean in (output_tokens, input_tokens * (1 - hit_rate))
    )
    if has_replies:
        return _unshared(0.0, questions + round(input_tokens * hit_rate), replies)
    return _trace(0.0, [[(0, round(input_tokens * hit_rate)), (1 + at, own)] for at, own in enumerate(questions)], 1)


def deepseek_day(data, role, clients):
    """One replica of the `role`, prefill or decode, under a closed loop. The other side is never the limit."""
    (day,) = read(data, "deepseek_day")
    gpus = {side: int(day[f"{side}_parallelism"].split()[0].removeprefix("EP")) for side in ("prefill", "decode")}
    options = _node(data, day | {"engine": DEFAULT_ENGINE, "precision": "fp8"}) | {"clients": clients}
    options |= dict.fromkeys(("gpus", "attention_dp", "expert_parallel"), gpus[role])
    if role == "decode":
        options |= dict.fromkeys(("prefill_gpus", "prefill_attention_dp", "prefill_expert_parallel"), gpus["prefill"])
        options["prefill_nodes"] = _AMPLE_PREFILL_REPLICAS
    return Run(
        "deepseek_day",
        [day],
        options,
        [partial(_day_requests, day, DAY_ROUNDS * clients, has_replies=role == "decode")],
    )

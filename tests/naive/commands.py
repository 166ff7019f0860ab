"""The tokens that a plan's commands give room for, by each engine's own rules and from the words alone."""

import json
import re
import shlex
from collections import Counter
from typing import NamedTuple

#: From each config.json: layers whose KV grows, KV heads, a token's values in one head, and whether it has others.
GEOMETRY = {
    "llama-3.1-70b": (80, 8, 2 * 128, False),
    "llama-3.1-8b": (32, 8, 2 * 128, False),
    "qwen3-30b-a3b": (48, 4, 2 * 128, False),
    "qwen3-235b-a22b": (94, 4, 2 * 128, False),
    "deepseek-v3": (61, 1, 512 + 64, False),
    "gpt-oss-120b": (18, 8, 2 * 64, True),
    "qwen3.5-35b-a3b": (10, 2, 2 * 256, True),
}
WORKERS = {"dynamo.vllm": "vllm", "vllm": "vllm", "dynamo.sglang": "sglang", "sglang.launch_server": "sglang"}
WORKERS |= {"dynamo.trtllm": "trtllm", "trtllm-serve": "trtllm"}


class Started(NamedTuple):
    server: int
    variables: dict
    words: list
    #: What `echo` has written on that server, by path.
    files: dict

    @property
    def program(self):
        words = self.words[self.words.index("trtllm-llmapi-launch") + 1 :] if self.words[0] == "mpirun" else self.words
        return words[2] if words[0] == "python" else words[0]

    @property
    def engine(self):
        return WORKERS.get(self.program)

    def value(self, flag, default=None):
        return self.words[self.words.index(flag) + 1] if flag in self.words else default

    def number(self, flag, default=1):
        return int(self.value(flag, default))

    @property
    def connectors(self):
        config = json.loads(self.value("--kv-transfer-config", "{}"))
        listed = config.get("kv_connector_extra_config", {}).get("connectors", [config] if config else [])
        return {each["kv_connector"]: each.get("kv_connector_extra_config") for each in listed}

    @property
    def options(self):
        return self.files[self.value("--extra-engine-args") or self.value("--extra_llm_api_options")]

    @property
    def layout(self):
        """Its replica's GPUs, attention ranks and servers."""
        if self.engine == "sglang":
            return self.number("--tp-size"), self.number("--attn-dp-size"), self.number("--nnodes")
        if self.engine == "trtllm":
            gpus = self.options["tensor_parallel_size"]
            servers = len(self.value("--host").split(",")) if self.words[0] == "mpirun" else 1
            return gpus, gpus if self.options.get("enable_attention_dp") else 1, servers
        ranks = self.number("--data-parallel-size")
        local = 1 if "--data-parallel-rank" in self.words else self.number("--data-parallel-size-local", ranks)
        return ranks * self.number("--tensor-parallel-size"), ranks, self.number("--nnodes", ranks // local)

    @property
    def is_first(self):
        """Of its replica."""
        return not any(
            self.number(flag, 0) for flag in ("--node-rank", "--data-parallel-rank", "--data-parallel-start-rank")
        )


def address(server):
    return f"127.0.1.{server}"


def started(row, model="some/model"):
    """Every process of the fleet, with its variables filled in."""
    found, files = [], {}
    for command, ranges in zip(row["commands"], row["servers"], strict=True):
        ends = [part.split("-") for part in ranges.split(",")]
        for server in (number for end in ends for number in range(int(end[0]), int(end[-1]) + 1)):
            text = re.sub(r"\$\{SERVER_(\d+):\?}", lambda match: address(match[1]), command)
            text = text.replace("${THIS_SERVER:?}", address(server)).replace("${LEADER:?}", address(1))
            words, variables = shlex.split(text.replace("${MODEL:?}", model)), {}
            while "=" in words[0]:
                name, _, variables[name] = words.pop(0).partition("=")
            if words[0] == "echo":
                files.setdefault(server, {})[words[3]] = json.loads(words[1])
            else:
                found.append(Started(server, variables, words, files.setdefault(server, {})))
    return found


def gpu_token_bytes(worker, model):
    layers, heads, values, _ = GEOMETRY[model]
    gpus, ranks, _ = worker.layout
    cache = worker.options["kv_cache_config"] if worker.engine == "trtllm" else {}
    dtype = cache.get("dtype") or worker.value("--kv-cache-dtype", "")
    return layers * max(1, heads * ranks // gpus) * values * (1 if dtype.startswith("fp8") else 2)


def hbm_tokens(worker, model, memory, weights, activations, runtime):
    """Of one attention rank, given the bytes that the engine measures on one GPU."""
    token_bytes = gpu_token_bytes(worker, model)
    if worker.engine == "vllm":
        share = float(worker.value("--gpu-memory-utilization", 0))
        return worker.number("--kv-cache-memory-bytes", share * memory - weights - activations - runtime) // token_bytes
    if worker.engine == "sglang":
        free = float(worker.value("--mem-fraction-static")) * (memory - runtime) - weights
        return min(free // token_bytes, worker.number("--max-total-tokens", 10**12))
    cache = worker.options["kv_cache_config"]
    free = cache["free_gpu_memory_fraction"] * (memory - weights - activations - runtime)
    return min(free // token_bytes, cache.get("max_tokens", 10**12))


def outer_tokens(processes, model):
    """Over the fleet, by tier. Watermarks aside."""
    _, heads, _, is_hybrid = GEOMETRY[model]
    is_latent, tokens = heads == 1 and not is_hybrid, Counter()
    for worker in (each for each in processes if each.engine):
        gpus, ranks, servers = worker.layout
        one_gpu, rank_gpus, rank_servers = gpu_token_bytes(worker, model), gpus // ranks, max(1, servers // ranks)
        every_gpu, one_copy = one_gpu * rank_gpus, one_gpu * min(heads, rank_gpus)
        if worker.engine == "trtllm":
            tokens["dram"] += worker.options["kv_cache_config"].get("host_cache_size", 0) // one_gpu * ranks
        if worker.engine == "sglang" and worker.is_first and "--hicache-size" in worker.words:
            if worker.value("--hicache-host-memory-mode") != "buffer_only":
                tokens["dram"] += worker.number("--hicache-size") * 10**9 // one_gpu * ranks
            # Each GPU evicts its own files, and of a latent only an attention rank's first GPU has any.
            tokens["nvme"] += int(worker.variables.get("SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE", 0)) // one_gpu * ranks
            lent = int(worker.variables.get("MOONCAKE_GLOBAL_SEGMENT_SIZE", 0)) // rank_gpus * gpus
            tokens["pool"] += lent // (one_gpu if is_latent else every_gpu)
        if worker.is_first and (extra := worker.connectors.get("OffloadingConnector")):
            tokens["dram"] += extra["cpu_bytes_to_use"] // (one_gpu * rank_servers if is_latent else every_gpu) * ranks
        if worker.is_first and "MooncakeStoreConnector" in worker.connectors:
            tokens["pool"] += (
                worker.files[worker.variables["MOONCAKE_CONFIG_PATH"]]["global_segment_size"] * gpus // one_copy
            )
        if extra := worker.connectors.get("LMCacheMPConnector"):
            port = str(extra.get("lmcache.mp.port") or extra["lmcache.mp.server_urls"][0].rpartition(":")[2])
            (cache,) = (
                each
                for each in processes
                if each.program == "lmcache" and (each.server, each.value("--port")) == (worker.server, port)
            )
            stored = one_gpu * rank_servers if is_latent else every_gpu
            tokens["dram"] += float(cache.value("--l1-size-gb")) * 2**30 / stored
            for adapter in (json.loads(word) for word in cache.words if word.startswith("{")):
                tokens["nvme"] += adapter.get("max_capacity_gb", 0) * 2**30 / stored
                tokens["pool"] += adapter.get("global_segment_size", 0) / (one_gpu if is_latent else every_gpu)
    return +tokens

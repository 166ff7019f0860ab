"""The replicas of a fleet as processes on servers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from mrc.fleet.layout import Layout
from mrc.fleet.tiering import NodeGroup, ResolvedTier
from mrc.planning.engines.checkpoints import checkpoint_of
from mrc.planning.engines.shell import variable
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.node import Node
from mrc.pricing.room import server_gpus

#: None for replicas that do both.
Role = Literal["prefill", "decode"] | None
THIS_SERVER, LEADER = variable("THIS_SERVER"), variable("LEADER")
#: The tiers behind HBM that some engine runs.
TIERS = ("dram", "nvme", "pool")
_LOOPBACK, _FOLDER = "127.0.0.1", "/mnt/nvme/kv"
#: Host memory between the GPUs and a further tier: so much for each GPU, and enough for so many of the longest prompt.
_STAGING_GPU_BYTES, _STAGED_PROMPTS = 8 * 10**9, 2
#: Attention kernels take these. Those for a latent take only the first.
_BLOCK_TOKENS = (64, 32, 16)


class Process(NamedTuple):
    """The part of a replica that is on one server."""

    #: From 1.
    server: int
    first_gpu: int
    #: 0 on the replica's first server.
    part: int

    def port(self, first: int) -> int:
        """Engines also use the next few, so those of replicas on one server lie far apart."""
        return first + 20 * self.first_gpu


@dataclass(frozen=True)
class Replicas:
    """Those of one role, under one engine. A dense model's attention ranks share nothing, so each is a replica."""

    group: NodeGroup
    role: Role
    engine: str
    model: str
    processes: tuple[Process, ...]
    #: Of the whole fleet.
    fleet_servers: int

    @cached_property
    def node(self) -> Node:
        """A share or a capacity that was given holds only for the engine that was simulated."""
        node = self.group.node
        return node if self.is_simulated else replace(node, engine=self.engine, memory_share=None, kv_tokens=None)

    @property
    def is_simulated(self) -> bool:
        return self.engine == self.group.node.engine

    @property
    def ranks(self) -> int:
        return self.node.attention_ranks // _replicas_a_node(self.node)

    @property
    def gpus(self) -> int:
        return self.ranks * self.node.rank_gpus

    @property
    def count(self) -> int:
        return self.group.nodes * _replicas_a_node(self.node)

    @property
    def parts(self) -> int:
        return len(self.processes) // self.count

    @property
    def rank_parts(self) -> int:
        """The servers that one attention rank spans."""
        return max(1, self.parts // self.ranks)

    @cached_property
    def tiers(self) -> dict[str, ResolvedTier]:
        return {tier.name: tier for tier in self.group.tiers if tier.name in TIERS and not tier.hardware.is_in_gpu}

    @property
    def dram_policy(self) -> str | None:
        """Its name without parameters, if it has no parts."""
        policy = self.tiers["dram"].params.policy if "dram" in self.tiers else None
        return policy.layers[0].name if policy and len(policy.layers) == 1 else None

    def size_bytes(self, name: str) -> int:
        """One replica's part of a tier. Without dram, the host memory that further tiers are reached through."""
        if name in self.tiers:
            return int(self.tiers[name].total_bytes) // self.count
        workload = self.group.workload
        longest = int(workload.steps.input_tokens.max()) if isinstance(workload, PrefixWorkload) else 0
        prompts_bytes = _STAGED_PROMPTS * longest * self.ranks * self.node.resident_kv_bytes_per_token
        return max(_STAGING_GPU_BYTES * self.gpus, prompts_bytes)

    @property
    def given_hbm_bytes(self) -> int | None:
        """One GPU's room for KV, where it is not what the engine's memory share leaves."""
        configs = zip(self.group.system.tiers, self.group.tiers, strict=True)
        config, hbm = [pair for pair in configs if pair[1].hardware.is_in_gpu][-1]
        if config.capacity is not None and hbm.rented_bytes:
            return int(hbm.rented_bytes) // self.node.gpu_count
        return self.node.free_memory_bytes // self.node.gpu_count if self.node.kv_tokens else None

    @property
    def given_rank_tokens(self) -> int | None:
        given = self.given_hbm_bytes
        return given and given * self.node.rank_gpus // self.node.resident_kv_bytes_per_token

    @property
    def max_batch(self) -> int:
        return self.group.system.scheduler.max_batch or self.node.default_max_batch

    @property
    def simulated_block_tokens(self) -> int:
        workload = self.group.workload
        return workload.steps.block_tokens if isinstance(workload, PrefixWorkload) else 1

    def block_tokens(self, least: int = 16) -> int:
        """The largest that divides the simulated block, so that it hits whatever that did."""
        sizes = [size for size in _BLOCK_TOKENS if size >= (_BLOCK_TOKENS[0] if self.node.model.latent else least)]
        return next((size for size in sizes if self.simulated_block_tokens % size == 0), sizes[-1])

    def kv_dtype(self, fp8: str) -> str | None:
        """By the engine's name. A checkpoint's own fp8 must be overridden."""
        return fp8 if self.node.model.kv_bits == 8 else "bfloat16" if self.group.system.kv_dtype == "bf16" else None

    def address(self, server: int | None = None) -> str:
        """Without a number, of the server that runs the command."""
        return _LOOPBACK if self.fleet_servers == 1 else variable(f"SERVER_{server}") if server else THIS_SERVER

    def devices(self, process: Process) -> dict[str, object]:
        """A replica with the first GPUs of a server needs none."""
        name = "HIP_VISIBLE_DEVICES" if self.node.gpu.platform == "rocm" else "CUDA_VISIBLE_DEVICES"
        gpus = range(process.first_gpu, process.first_gpu + self.gpus)
        return {name: ",".join(map(str, gpus))} if process.first_gpu else {}

    def folder(self, process: Process) -> str:
        return f"{_FOLDER}/{process.first_gpu}"


def replicas_of(layout: Layout, engine: str) -> list[Replicas]:
    """Those that prefill come first. They fill one server after another."""
    sides: list[tuple[NodeGroup, Role]] = [(layout.decode, None)]
    if layout.prefill:
        sides = [(layout.prefill, "prefill"), (layout.decode, "decode")]
    size, server, used, placed = server_gpus(layout.node.gpu), 1, 0, []
    for group, _ in sides:
        gpus, processes = group.node.gpu_count // _replicas_a_node(group.node), []
        for _replica in range(group.nodes * _replicas_a_node(group.node)):
            for part in range(-(-gpus // size)):
                if used and used + gpus > size:
                    server, used = server + 1, 0
                processes.append(Process(server, used, part))
                used += gpus
        placed.append(tuple(processes))
    model = checkpoint_of(layout)[0]
    return [Replicas(*side, engine, model, processes, server) for side, processes in zip(sides, placed, strict=True)]


def _replicas_a_node(node: Node) -> int:
    return 1 if node.model.experts else node.attention_ranks

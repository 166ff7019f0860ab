"""One serving node: a model on some GPUs, with the prices and speeds that follow."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from mrc.catalog import Catalog, Engine, Gpu, Link, Model, Tier
from mrc.catalog.cache_groups import CacheGroup
from mrc.catalog.lookup import built_in_engines
from mrc.errors import MrcError
from mrc.options.serving import DEFAULT_ENGINE, DEFAULT_GPU, DEFAULT_GPU_COUNT, DEFAULT_MODEL, KV_BITS, NodeOptions
from mrc.pricing.room import USUAL_SHARE, Room, copies_kept, estimate_room
from mrc.units import format_bytes
from mrc.warnings import ResultWarning

AnyLink = TypeVar("AnyLink", bound=Link)

GB = 1e9
HOURS_PER_MONTH = 730


@dataclass(frozen=True)
class Node:
    model: Model
    gpu: Gpu
    #: They serve one replica of the model, and may span servers.
    gpu_count: int
    engine: str = DEFAULT_ENGINE
    memory_share: float | None = None
    #: Of one attention rank, from the engine's log. It takes the place of the estimate.
    kv_tokens: int | None = None
    #: Tiers outside the GPUs hold one copy, whatever the engine would store.
    offloads_one_copy: bool = False
    #: Groups of GPUs that each run attention on their own requests, in tensor parallel.
    attention_ranks: int = 1
    #: Groups of GPUs that each hold some of the routed experts.
    expert_groups: int = 1
    engines: tuple[Engine, ...] = field(default_factory=built_in_engines, repr=False)

    def __post_init__(self) -> None:
        for flag, groups in ("--attention-dp", self.attention_ranks), ("--expert-parallel", self.expert_groups):
            if self.gpu_count % groups:
                raise MrcError(f"{flag} {groups} must divide --gpus, which counts all {self.gpu_count} GPUs of a node.")
        experts = self.model.experts.count if self.model.experts else 0
        if self.expert_groups > max(1, experts):
            has = f"has only {experts} experts a layer" if experts else "has no experts"
            raise MrcError(f"--expert-parallel {self.expert_groups} does not apply: {self.model.name} {has}.")

    @classmethod
    def choose(cls, catalog: Catalog, options: NodeOptions) -> "Node":
        model, gpu = catalog.model(options.model or DEFAULT_MODEL), catalog.gpu(options.gpu or DEFAULT_GPU)
        if options.kv_dtype is not None:
            model = model.with_kv_bits(KV_BITS[options.kv_dtype])
        if options.weight_bits is not None:
            model = model.with_weight_bits(options.weight_bits)
        if options.gpu_price is not None:
            gpu = replace(gpu, usd_per_hour=options.gpu_price, source=f"price: given; else {gpu.source}")
        gpus, engine = options.gpus or DEFAULT_GPU_COUNT, options.engine or DEFAULT_ENGINE
        return cls(
            model,
            gpu,
            gpus,
            engine,
            options.memory_share,
            options.kv_tokens,
            attention_ranks=options.attention_dp or 1,
            expert_groups=options.expert_parallel or 1,
            engines=tuple(catalog.engines.values()),
        )

    @property
    def rank_gpus(self) -> int:
        return self.gpu_count // self.attention_ranks

    @property
    def engine_details(self) -> Engine:
        return next(entry for entry in self.engines if entry.name == self.engine)

    @property
    def default_max_batch(self) -> int:
        """The running requests of one rank."""
        engine = self.engine_details
        return engine.max_batch if self.gpu.takes_large_batches else engine.small_gpu_max_batch

    @property
    def peak_flops_per_s(self) -> float:
        """For products with the weights."""
        return self.gpu_count * 1e12 * self.gpu.products_in(self.model.weight_bits)[1]

    @property
    def resident_kv_bytes_per_token(self) -> int:
        """In GPU memory, with the copies that tensor parallelism makes."""
        return round(self.model.kv_bytes_per_token * self.model.kv_copies(self.rank_gpus))

    @property
    def usable_memory_bytes(self) -> int:
        """For a cache of weights, which these engines do not run."""
        return round(self.gpu_count * self.gpu.memory_bytes * (self.memory_share or USUAL_SHARE))

    @cached_property
    def room(self) -> Room:
        return estimate_room(self.model, self.gpu, self.gpu_count, self.engine, self.memory_share, self.attention_ranks)

    @property
    def free_memory_bytes(self) -> int:
        """What the engine leaves for KV, over all ranks. Negative if the weights do not fit."""
        if self.kv_tokens:
            return self.attention_ranks * self.kv_tokens * self.resident_kv_bytes_per_token
        return self.room.kv_bytes

    @property
    def hbm_kv_tokens(self) -> int:
        return max(0, self.free_memory_bytes) // self.resident_kv_bytes_per_token

    def kv_bytes_per_token(self, tier: Tier, rules: str | None = None) -> int:
        """With the copies that `tier` holds. Of a tier's `rules`, only LMCache's take the place of the engine's."""
        copies = self.kept_copies(tier, rules)
        return self.resident_kv_bytes_per_token if copies is None else copies * self.model.kv_bytes_per_token

    def kept_copies(self, tier: Tier, rules: str | None = None) -> int | None:
        """Where copies are dropped on the way to `tier`, those that remain. None if it holds all that the GPUs do."""
        if tier.is_gpu_memory:
            return None
        if self.offloads_one_copy:
            return 1
        return copies_kept(self.model, self.gpu, self.rank_gpus, rules if rules == "lmcache" else self.engine, tier)

    def cache_groups(self, tier: Tier) -> tuple[CacheGroup, ...]:
        """With the copies that `tier` holds."""
        if (copies := self.kept_copies(tier)) is None:
            return self.model.cache_groups_on(self.rank_gpus)
        return tuple(group._replace(layer_bytes=copies * group.layer_bytes) for group in self.model.cache_groups)

    def attach(self, tier: Tier) -> Tier:
        """`tier` with the speeds and the price that it takes from this node's GPUs filled in."""
        own_price = self.gpu.usd_per_hour * HOURS_PER_MONTH / self.gpu.memory_gb
        price = own_price if tier.usd_per_gb_month is None else tier.usd_per_gb_month
        return replace(self.connect(tier), usd_per_gb_month=price)

    def connect(self, link: AnyLink) -> AnyLink:
        """`link` with its speeds filled in. Unless it says otherwise, it writes as fast as it reads."""
        read_gb_s = link.read_gb_s or self.gpu_count * getattr(self.gpu, f"{link.rides_on}_gb_s")
        return replace(link, read_gb_s=read_gb_s, write_gb_s=link.write_gb_s or read_gb_s)

    def describe(self) -> dict[str, Any]:
        model = self.model
        return {
            "model": model.name,
            "model_source": f"{model.source} ({model.as_of})" if model.as_of else model.source,
            "weight_bits": model.weight_bits,
            "kv_bits": model.kv_bits,
            "kv_bytes_per_token": model.kv_bytes_per_token,
            "gpu": self.gpu.name,
            "gpus": self.gpu_count,
            "attention_dp": self.attention_ranks,
            "expert_parallel": self.expert_groups,
            "engine": self.engine,
            "hbm_kv_tokens": self.hbm_kv_tokens,
            "kv_tokens_given": self.kv_tokens is not None,
            "gpu_details": msgspec.to_builtins(self.gpu),
            "engine_details": msgspec.to_builtins(self.engine_details),
        }

    def room_warnings(self) -> list[ResultWarning]:
        """Doubts about the model's sizes, and about the room that they leave."""
        if self.kv_tokens or not self.room.is_share_raised:
            return self.model.warnings()
        text = (
            f"{self.model.name} nearly fills {self.gpu_count} x {self.gpu.name}, so {self.engine} is taken to run with "
            f"a memory share of {self.room.memory_share:g}. Its room of {self.hbm_kv_tokens:,} tokens is then a rough "
            "guess: give --kv-tokens from the engine's log."
        )
        return [*self.model.warnings(), ResultWarning("memory-share-raised", text)]

    def warnings(self) -> list[ResultWarning]:
        text = (
            f"The weights of {self.model.name} ({format_bytes(self.room.weight_bytes)}) do not fit on "
            f"{self.gpu_count} x {self.gpu.name}, so the GPU costs are those of a node that cannot exist. Raise --gpus."
        )
        return self.room_warnings() + [ResultWarning("weights-do-not-fit", text)] * (self.free_memory_bytes <= 0)

"""The pool: a Mooncake store, to which each replica lends host memory."""

from mrc.planning.engines.replicas import Replicas
from mrc.planning.engines.shell import at, line

_MASTER_PORT = 50051
#: Eviction runs behind the writes, so a store that is to stay full still needs this much free, and frees that much.
_FULLEST, _LEAST_EVICTED = 0.95, 0.02


def eviction(side: Replicas, name: str) -> tuple[float, float]:
    """How full a tier of Mooncake or LMCache gets, and the share that it then evicts."""
    params = side.tiers[name].params if name in side.tiers else None
    if params is None:
        return _FULLEST, _LEAST_EVICTED
    return min(params.evict_at, _FULLEST), max(params.evict_share, _LEAST_EVICTED)


def master(side: Replicas) -> str:
    fullest, evicted = eviction(side, "pool")
    return line(["mooncake_master", f"--eviction_high_watermark_ratio={fullest:g}", f"--eviction_ratio={evicted:g}"])


def client(side: Replicas, segment_bytes: int, master_key: str = "master_server_address") -> dict[str, object]:
    return {
        master_key: at(side.address(1), _MASTER_PORT),
        "metadata_server": "P2PHANDSHAKE",
        "protocol": "rdma",
        "global_segment_size": segment_bytes,
    }

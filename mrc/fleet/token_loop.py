"""A system as a trace of experts or decode-time KV completes it."""

from msgspec.structs import replace

from mrc.catalog.system import System
from mrc.errors import MrcError
from mrc.policies.workload import ObjectWorkload, Workload
from mrc.replay.preparation import require_sizes
from mrc.replay.token_loop import TokenLoop
from mrc.units import format_bytes, parse_size


def require_one_node(loop: TokenLoop | None, nodes: int | None) -> None:
    if loop and (nodes or 1) > 1:
        raise MrcError(
            f"the steps of {loop.trace.origin} are the layers of one model, so they cannot be routed among {nodes} "
            "nodes. For more GPUs on the one node, give --gpus."
        )


def fit_system(system: System, loop: TokenLoop, workload: Workload) -> System:
    """What the system leaves unset: the model, the GPUs, a step's time, and the GPU memory left for weights."""
    assert isinstance(workload, ObjectWorkload)
    require_one_node(loop, system.nodes)
    sizes = [parse_size(tier.capacity or "1B") for tier in system.tiers if not tier.backing]
    require_sizes(loop, workload, has_counts=all(size.unit != "bytes" for size in sizes))
    compute_s = system.scheduler.step_compute_s or float(loop.step_compute_s(workload)[workload.scored_steps].mean())
    system = system.changed(gpus=loop.node.gpu_count, scheduler=system.scheduler.changed(step_compute_s=compute_s))
    if loop.model:
        system = system.changed(model=system.model or loop.model.name)
    if not (loop.holds_weights and workload.trace.has("size_bytes")):
        return system
    budget_bytes, tiers = loop.budget_bytes(workload.decode_batch), list(system.tiers)
    for place, tier in enumerate(tiers):
        if tier.name == "hbm" and tier.capacity is None and tier.pinned is None:
            if budget_bytes <= 0:
                raise MrcError(
                    f"the dense weights and the KV take {format_bytes(-budget_bytes)} more than the GPUs have, so no "
                    "expert fits. Lower --weight-bits or --context-tokens, or give --stream-dense or more --gpus."
                )
            tiers[place] = replace(tier, capacity=f"{budget_bytes}B")
    return system.changed(tiers=tuple(tiers))

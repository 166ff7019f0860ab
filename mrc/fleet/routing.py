"""A router as the user names it: `prefix-hash:hash_tokens=2048`."""

from typing import Any

import numpy as np
from msgspec.structs import fields

from mrc.errors import MrcError, unknown_name
from mrc.fleet.loop.params import ROUTERS, RouterParams
from mrc.jit.arrays import Array
from mrc.options.serving import MOST_NODES
from mrc.options.tables import checked, with_known_keys
from mrc.policies.workload import ObjectWorkload, Workload

_OTHER_NAMES = {"sglang": "cache-aware", "dynamo": "kv-aware", "kv": "kv-aware", "topology": "topology-aware"}
_FIELDS = [field for field in fields(RouterParams) if field.name != "name"]


def router_parameters(name: str) -> dict[str, Any]:
    """Those that the router takes, with their defaults."""
    return {field.name: field.default for field in _FIELDS if field.type.__metadata__[-1].extra["router"] == name}


def parse_router(text: str) -> RouterParams:
    name, *settings = text.strip().lower().split(":")
    name = _OTHER_NAMES.get(name, name.replace("_", "-"))
    if name not in ROUTERS:
        raise unknown_name("router", name, ROUTERS)
    table = {key: value for key, _, value in (setting.partition("=") for setting in settings)}
    where = f"the router {name}"
    return checked(with_known_keys(table, router_parameters(name), where) | {"name": name}, RouterParams, where)


def choose_router(text: str, nodes: int | None, workload: Workload) -> tuple[RouterParams, int, Array | None]:
    """The router, the number of nodes, and each step's node if the trace is to say."""
    router, trace = parse_router(text), workload.trace
    if router.name != "recorded":
        return router, nodes or 1, None
    if not trace.has("node"):
        raise MrcError(
            f"the recorded router needs each request's node, and {trace.origin} has none. Give --column node=NAME."
        )
    codes, names = trace.labels("node")
    if None in names:
        missing = np.count_nonzero(codes == names.index(None))
        raise MrcError(f"the recorded router needs each request's node, and {missing:,} in {trace.origin} have none.")
    if len(names) > (nodes or MOST_NODES):
        raise MrcError(f"{trace.origin} names {len(names):,} nodes, which is more than {nodes or MOST_NODES:,}.")
    placement = workload.steps.per_step(codes) if isinstance(workload, ObjectWorkload) else codes
    return router, nodes or len(names), placement


def spread_over_ranks(nodes: Array, ranks: int) -> Array:
    """Each step's rank, where a node deals its steps out to its `ranks` in turn."""
    order, turns = np.argsort(nodes, kind="stable"), np.zeros(len(nodes), np.int64)
    turns[order] = np.arange(len(nodes)) - np.searchsorted(nodes[order], nodes[order])
    return np.asarray(nodes.astype(np.int64) * ranks + turns % ranks)

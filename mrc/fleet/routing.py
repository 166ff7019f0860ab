"""A router as the user names it: `prefix-hash:hash_tokens=2048`."""

from typing import Annotated

import numpy as np
from msgspec import Meta
from msgspec.structs import asdict

from mrc.catalog.entry import NotNegative, Strict, Whole, WholeOrZero
from mrc.errors import MrcError, unknown_name
from mrc.fleet.loop.params import ROUTERS, RouterParams
from mrc.jit.arrays import Array
from mrc.options.serving import MOST_NODES
from mrc.options.tables import checked
from mrc.policies.workload import ObjectWorkload, Workload

_OTHER_NAMES = {"sglang": "cache-aware", "dynamo": "kv-aware", "kv": "kv-aware", "topology": "topology-aware"}


class _NoSettings(Strict, frozen=True):
    pass


class _PrefixHash(Strict, frozen=True):
    hash_tokens: Whole = RouterParams.hash_tokens


class _KvAware(Strict, frozen=True):
    prefill_scale: NotNegative = RouterParams.prefill_scale


class _CacheAware(Strict, frozen=True):
    match_share: Annotated[float, Meta(ge=0, le=1)] = RouterParams.match_share
    load_gap: WholeOrZero = RouterParams.load_gap
    load_ratio: NotNegative = RouterParams.load_ratio


SETTINGS: dict[str, type[Strict]] = {"prefix-hash": _PrefixHash, "kv-aware": _KvAware, "cache-aware": _CacheAware}


def parse_router(text: str) -> RouterParams:
    name, *settings = text.strip().lower().split(":")
    name = _OTHER_NAMES.get(name, name.replace("_", "-"))
    if name not in ROUTERS:
        raise unknown_name("router", name, ROUTERS)
    table = {key: value for key, _, value in (setting.partition("=") for setting in settings)}
    return RouterParams(name, **asdict(checked(table, SETTINGS.get(name, _NoSettings), f"the router {name}")))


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
    return (
        router,
        nodes or len(names),
        workload.steps.per_step(codes) if isinstance(workload, ObjectWorkload) else codes,
    )

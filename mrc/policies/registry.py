"""Policies and parts by name. A module is imported only when it is asked for."""

import hashlib
import importlib.util
import inspect
import sys
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from mrc.errors import MrcError, unknown_name
from mrc.jit.frozen import key_by_source
from mrc.policies.sources import blame, fault

ENTRY_POINT_GROUP = "mrc.policies"

POLICIES = {
    "lru": "classic.lru:Lru",
    "fifo": "classic.fifo:Fifo",
    "random": "classic.random:Random",
    "clock": "classic.clock:Clock",
    "sieve": "classic.sieve:Sieve",
    "lfu": "classic.lfu:Lfu",
    "slru": "classic.slru:Slru",
    "2q": "classic.two_queue:TwoQueue",
    "arc": "classic.arc:Arc",
    "lirs": "classic.lirs:Lirs",
    "s3fifo": "classic.s3fifo:S3Fifo",
    "wtinylfu": "classic.wtinylfu:WindowTinyLfu",
    "gdsf": "classic.gdsf:Gdsf",
    "belady": "classic.belady:Belady",
    "vllm": "engines.vllm:Vllm",
    "vllm-0.11": "engines.vllm:OlderVllm",
    "vllm-arc": "engines.vllm_arc:VllmArc",
    "sglang": "engines.sglang:Sglang",
    "trtllm": "engines.trtllm:TensorRtLlm",
    "length-aware": "inference.length_aware:LengthAware",
    "cost-aware": "inference.cost_aware:CostAware",
    "tail-lru": "inference.tail_lru:TailLru",
    "workload-aware": "inference.workload_aware:WorkloadAware",
    "segmented": "inference.segmented:Segmented",
    "extent-lru": "inference.extent_lru:ExtentLru",
    # Its earlier name.
    "hybrid": "inference.extent_lru:ExtentLru",
    "hot-zone": "parts.hot_zone:HotZone",
    "residency": "inference.residency:Residency",
    "regret": "inference.regret:Regret",
    "hazard": "inference.hazard:Hazard",
    "vllm-hazard": "inference.hazard.prefixes:VllmHazard",
    "least-stale": "token_loop.least_stale:LeastStale",
    "lfru": "token_loop.fading:Lfru",
    "ema": "token_loop.fading:Ema",
}

PARTS = {
    "second-sight": "parts.second_sight:SecondSight",
    "tinylfu": "parts.tinylfu:TinyLfu",
    "size": "parts.size:SizeLimit",
    "bypass": "parts.bypass:Bypass",
    "retain": "parts.retain:Retain",
    "leaf-first": "parts.leaf_first:LeafFirst",
    "warm": "parts.warm:WarmStart",
    "prefetch": "parts.prefetch:SequentialPrefetch",
    "hot-zone": POLICIES["hot-zone"],
    "layer-budget": "token_loop.budgets:LayerBudget",
    "hot-experts": "token_loop.pinning:HotExperts",
    "next-layer": "token_loop.next_layer:NextLayer",
    "anchors": "token_loop.pinning:Anchors",
    "head-budget": "token_loop.budgets:HeadBudget",
    "rope-prefetch": "token_loop.rope_prefetch:RopePrefetch",
}


def installed_names() -> list[str]:
    """The policies and parts that other packages offer."""
    return sorted({point.name for point in entry_points(group=ENTRY_POINT_GROUP)} - {*POLICIES, *PARTS})


def find_class(name: str) -> Any:
    """The class for a built-in name, an entry point or the path of a Python file."""
    if place := (POLICIES | PARTS).get(name.lower()):
        module, _, attribute = place.partition(":")
        return getattr(import_module(f"mrc.policies.{module}"), attribute)
    cls = _only_policy(_import_file(Path(name)), name) if name.endswith(".py") else _installed(name)
    key_by_source(cls)
    return cls


def _installed(name: str) -> Any:
    for point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        try:
            found = point.load()
        except Exception as error:
            raise MrcError(f"the policy {name!r} ({point.value}) failed to load: {error!r}") from error
        return found if hasattr(found, "traits") else _only_policy(found, point.value)
    raise unknown_name("policy", name, ["opt", *(POLICIES | PARTS), *installed_names()])


def _import_file(path: Path) -> ModuleType:
    try:
        source, origin = path.read_bytes(), str(path.resolve())
    except OSError as error:
        raise MrcError(f"{path}: cannot read the policy: {error.strerror}.") from error
    # Named by content and compiled from it, so that neither Python nor Numba can serve an earlier edit.
    name = f"mrc_user_policy_{hashlib.sha256(origin.encode() + source).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, origin)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, origin, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise fault(blame(error, [origin])) from error
    return sys.modules[name]


def _only_policy(module: Any, origin: str) -> Any:
    found = [
        value
        for value in vars(module).values()
        if inspect.isclass(value) and hasattr(value, "traits") and value.__module__ == module.__name__
    ]
    if len(found) != 1:
        raise MrcError(f"{origin} must define exactly one class with @policy, and defines {len(found)}.")
    return found[0]

"""What a replay takes in memory. It grows with distinct keys, which are known before anything is kept for them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mrc import memory
from mrc.policies.setup import Setup
from mrc.policies.spec import PolicySpec
from mrc.policies.workload import PrefixWorkload, Workload

# Per key: the peak while the facts of blocks are worked out.
_FACTS_BYTES = 52
# Per key and cache, beside the policy: presence and pins; a size; an expiry queue.
_CACHE_BYTES, _SIZE_BYTES, _EXPIRY_BYTES = 3, 8, 16
# Per key of a fleet: what it knows of the key, and its pins on each node.
_FLEET_BYTES, _PIN_BYTES = 32, 2
# Per chain, in a table of runs.
_CHAIN_BYTES = 4
# A smaller job is not worth measuring: no built-in policy keeps a kibibyte a key.
_FEW_KEYS = 1 << 14


def threads_that_fit(setups: Iterable[tuple[PolicySpec, Setup]], threads: int, *, has_ttl: bool) -> int:
    """How many of these caches can be replayed at once, up to `threads`. Refuses if none can."""
    for policy, setup in setups:
        if setup.key_count > _FEW_KEYS:
            what = f"Replaying {policy.text} on {_keys(setup.workload)}"
            _require(setup.workload, _facts_bytes(setup.workload), what, can_sample=True)
            cache_bytes = _cache_bytes(policy, setup, has_ttl)
            _require(setup.workload, cache_bytes, what, can_sample=True)
            while threads > 1 and not memory.fits(threads * cache_bytes):
                threads -= 1
    return threads


def require_room_for_fleet(
    workload: Workload, tiers: list[tuple[PolicySpec, Setup, int, bool]], pin_sets: int, chain_entries: int
) -> None:
    """Each tier that sees single keys comes with the number of its caches, and whether it has a TTL.

    All others, and the ranks, have `chain_entries` in their indexes of runs.
    """
    key_count, caches = workload.steps.key_count, sum(count for _, _, count, _ in tiers)
    if chain_entries > _FEW_KEYS:
        what = "Replaying this trace on so many nodes and tiers"
        memory.require(chain_entries * _CHAIN_BYTES, what, "Give fewer --nodes or tiers, or a shorter trace.")
    if key_count * caches <= _FEW_KEYS:
        return
    what = f"Replaying {_keys(workload)} through {caches:,} cache{'s' * (caches > 1)} (nodes x tiers)"
    _require(workload, _facts_bytes(workload), what, can_sample=False)
    needed_bytes = key_count * (_FLEET_BYTES + pin_sets * _PIN_BYTES)
    needed_bytes += sum(count * _cache_bytes(policy, setup, has_ttl) for policy, setup, count, has_ttl in tiers)
    _require(workload, needed_bytes, what, can_sample=False)


def _facts_bytes(workload: Workload) -> int:
    are_to_come = isinstance(workload, PrefixWorkload) and "facts" not in vars(workload)
    return workload.steps.key_count * _FACTS_BYTES * are_to_come


def _cache_bytes(policy: PolicySpec, setup: Setup, has_ttl: bool) -> int:
    try:
        # Arrays of zeros take no memory until they are written.
        policy_bytes = _array_bytes(policy.create(setup), {id(array) for array in setup.workload.facts})
    except MemoryError:
        return 2 * (memory.available_bytes() or 0)
    return policy_bytes + setup.key_count * (_CACHE_BYTES + _SIZE_BYTES * setup.in_bytes + _EXPIRY_BYTES * has_ttl)


def _array_bytes(state: Any, counted: set[int]) -> int:
    if isinstance(state, np.ndarray) and id(state) not in counted:
        counted.add(id(state))
        return state.nbytes
    return sum(_array_bytes(member, counted) for member in state) if isinstance(state, tuple) else 0


def _keys(workload: Workload) -> str:
    return f"{workload.steps.key_count:,} distinct {'blocks' if isinstance(workload, PrefixWorkload) else 'objects'}"


def _require(workload: Workload, needed_bytes: float, what: str, *, can_sample: bool) -> None:
    if memory.fits(needed_bytes):
        return
    options = [memory.sample_that_fits(needed_bytes)] if can_sample else []
    if isinstance(workload, PrefixWorkload):
        factor = next((2**power for power in range(1, 20) if memory.fits(1.5 * needed_bytes / 2**power)), 2**20)
        options.append(f"--block-size {workload.steps.block_tokens * factor}")
    if not can_sample:
        options += ["fewer --nodes or tiers", "a shorter trace"]
    memory.require(needed_bytes, what, f"Give {', or '.join(options)}.")

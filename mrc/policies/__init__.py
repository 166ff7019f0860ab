"""Eviction, admission and prefetch policies, and what is needed to write one (see docs/writing-a-policy.md)."""

from mrc.jit import helper
from mrc.options.policies import variant
from mrc.policies.cache import NONE, Cache
from mrc.policies.contract import Amount, Count, Distance, Policy, Share, policy
from mrc.policies.setup import Setup
from mrc.policies.structures.heap import Heap
from mrc.policies.structures.queues import Queue, Queues

__all__ = [
    "NONE",
    "Amount",
    "Cache",
    "Count",
    "Distance",
    "Heap",
    "Policy",
    "Queue",
    "Queues",
    "Setup",
    "Share",
    "helper",
    "policy",
    "variant",
]

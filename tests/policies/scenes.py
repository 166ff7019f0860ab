"""Traffic that policies were made for."""

from functools import cache

import numpy as np
import pyarrow as pa

import mrc


def talk(name, rate, **keys):
    turns = {"turns": 6, "think": {"p50": "30s", "p90": "60s"}, "message_tokens": 256, "reply_tokens": 64}
    return {"name": name, "arrivals": {"rate": rate}} | turns | keys


def conversations(*workloads, duration="30m"):
    return mrc.synth({"duration": duration, "hash_block_tokens": 256, "workload": list(workloads)})


def agents(rate, **keys):
    """Tools answer in seconds, and people in minutes."""
    waits = {"think": {"p50": "8s", "p90": "20s"}, "pause_share": 0.3, "pause": {"p50": "5m", "p90": "10m"}}
    return talk("agent", rate, turns=12, first_tokens=3000, tool_share=1, **waits) | keys


@cache
def agents_and_chat():
    """With system prompts, replies, edits and lengths at many levels."""
    lengths = {"message_tokens": {"p50": 300, "p90": 3000}, "reply_tokens": {"p50": 200, "p90": 900}}
    chat = talk("chat", 0.1, turns={"p50": 2, "p90": 6}, common_tokens=3000, edit=0.1, reasoning=0.3, **lengths)
    return conversations(agents(0.05, tenants=3, system_tokens=1000, **lengths), chat, duration="20m")


def accesses(keys):
    return pa.table({"key": np.asarray(keys, np.int64)})


def beside_lru(trace, policy, size, **options):
    """The rows of LRU and of `policy`."""
    return mrc.analyze(trace, policy=["lru", policy], sizes=size, **options)["curves"]

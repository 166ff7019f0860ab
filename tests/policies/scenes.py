"""Traffic that policies were made for."""

import numpy as np
import pyarrow as pa

import mrc


def talk(name, rate, **keys):
    turns = {"turns": 6, "think": {"p50": "30s", "p90": "60s"}, "message_tokens": 256, "reply_tokens": 64}
    return {"name": name, "arrivals": {"rate": rate}} | turns | keys


def conversations(*workloads, duration="30m"):
    return mrc.synth({"duration": duration, "hash_block_tokens": 256, "workload": list(workloads)})


def accesses(keys):
    return pa.table({"key": np.asarray(keys, np.int64)})


def beside_lru(trace, policy, size, **options):
    """The rows of LRU and of `policy`."""
    return mrc.analyze(trace, policy=["lru", policy], sizes=size, **options)["curves"]

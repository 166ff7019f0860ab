"""Small runs of each command, with names that would do harm if they were not kept as text."""

from functools import cache

import numpy as np

import mrc
from tests.traffic import requests

NAMES = ["<script>alert(1)</script>", "=cmd()", "-5", "a tenant whose name goes on and on, 客户 $1 and $2"]
#: With the byte sizes of DeepSeek, which eight GPUs hold eight times.
COPIED = {"model": "deepseek-v3", "gpu": "h200"}
SIZES = ["1GiB", "3GB", "5GiB", "100", "10GiB", "16GiB", "1TiB"]
POLICIES = {"_base $line$": "lru", "=ours <b>": "fifo", "bound": "opt"}
OURS_AND_LRU = list(POLICIES)[:2]


@cache
def trace(least_tokens=2000):
    numbers = np.random.default_rng(0).integers(30, size=300).tolist()
    labels = [NAMES[number % len(NAMES)] for number in numbers]
    paths = [[(number, least_tokens + 10 * row)] for row, number in enumerate(numbers)]
    return requests(np.arange(300) * 2.0, paths, 50, tenant=labels, **{"class": labels})


def _owned(html):
    (system := html.with_suffix(".toml")).write_text(
        "[ownership]\nusd_per_gpu = 32000\n[[budget]]\nnvme = '0.05%'\np99 = '2s'"
    )
    return mrc.simulate(
        trace(), system=system, nodes=2, tier=["hbm=5GiB", "dram=6GiB", "nvme=1TiB"], html=html, **COPIED
    )


def _plan(html, traffic=None, **options):
    """Its prompts are so long that DRAM lets a node go."""
    given = {"ttft_p99": "9s", "tpot_p99": "500ms", "vary": "nodes,dram", "confidence": "50%", "threads": 1}
    return mrc.plan(traffic or trace(40_000), kv_tokens=100_000, html=html, **given | options)


def _models(html):
    models = [NAMES[name in NAMES[:2]] for name in trace()["tenant"].to_pylist()]
    return _plan(html, trace().append_column("model", [models]), trust=False, nodes="1-2")


def _bill(html):
    """Of more days than there is room to name."""
    times_s = np.arange(300) // 10 * 86_400 + np.arange(300) % 10 * 30.0
    return mrc.bill(trace().set_column(0, "time_s", [times_s]), html=html)


def _shootout(html):
    """Its tables are too wide for a sheet of paper."""
    options = {"policy": POLICIES, "sizes": [f"{size}GiB" for size in range(2, 26)], "threads": 1}
    result = mrc.shootout({NAMES[3]: trace()}, html.with_suffix(""), **options)
    (html.with_suffix("") / "report.html").rename(html)
    return result


def _systems(html):
    options = {"policy": "lru", "sizes": "5GiB,10GiB", "system": "dram-offload", "threads": 1}
    result = mrc.shootout({NAMES[3]: trace()}, html.with_suffix(""), **options)
    (html.with_suffix("") / "report.html").rename(html)
    return result


STUDIES = {
    "analyze": lambda html: mrc.analyze(trace(), policy=POLICIES, sizes=SIZES, html=html),
    "simulate": _owned,
    "plan": _plan,
    "models": _models,
    "diagnose": lambda html: mrc.diagnose(trace(), tier="hbm=5GiB", html=html),
    "compare": lambda html: mrc.compare(trace(), trace().slice(100), tier="hbm=5GiB", html=html),
    "bill": _bill,
    "shootout": _shootout,
    "systems": _systems,
}

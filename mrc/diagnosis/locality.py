"""How much of a trace's reuse is in time and how much among neighbours, and so what kind of change can pay."""

import numpy as np

from mrc.fleet.layout import Layout
from mrc.policies.spec import PolicySpec
from mrc.policies.workload import ObjectWorkload, PrefixWorkload
from mrc.replay.runner import Cell
from mrc.results import Row, ratio

_EXTENT_ENTRIES = 16
#: That of `+prefetch`, which is replayed on objects.
_PREFETCH_DEPTH = 4
#: A change pays if it can save this share of LRU's misses.
_WORTHWHILE = 0.1
_NOT_MODELLED = "Layout inside a block and page size are not modelled."
#: By whether a policy pays, and whether a layout does.
_WHAT_PAYS = {(True, True): "hybrid", (True, False): "policy", (False, True): "layout", (False, False): "neither"}


def describe_locality(layout: Layout) -> Row:
    """In one cache with all of the fleet's room."""
    workload, in_bytes, rows = layout.workload, layout.params.in_bytes, slice(layout.workload.first_scored_row, None)
    total = len(workload.trace) - rows.start if layout.work is None else int(layout.work.input_tokens.sum())

    def run(policy: str) -> tuple[int, float | None]:
        """Its misses, and the share of what it prefetched that was used."""
        outcome = layout.runner.run(Cell(PolicySpec.parse(policy), layout.total_capacity, in_bytes))
        used = outcome.prefetched - outcome.prefetched_unused
        return total - int(outcome.hits[rows].sum()), ratio(used, outcome.prefetched)

    misses, curve = run("lru")[0], layout.runner.reuse(in_bytes).curve
    found: Row = {"reused_share": ratio(curve.ceiling, total)}
    for percent in (50, 90):
        amount = max(1, curve.capacity_for(-(-curve.ceiling * percent // 100))) if curve.ceiling else 0
        distance = layout.scale.of(amount, "bytes" if in_bytes else layout.scale.entry_unit)
        found[f"reuse_distance_p{percent}"] = distance.label if amount else None
    found["policy_gain"] = ratio(misses - run("opt")[0], misses)
    found |= dict.fromkeys(("mean_run", "sequential_share", "extent_use", "prefetch_accuracy", "layout_gain"))
    if isinstance(workload, PrefixWorkload) and len(lengths := workload.runs.length.astype(np.int64)):
        extents, blocks = int((-(-lengths // _EXTENT_ENTRIES)).sum()), int(lengths.sum())
        found["mean_run"] = blocks / len(lengths)
        found["sequential_share"] = 1 - len(lengths) / blocks
        found["prefetch_accuracy"] = _prefetch_accuracy(workload)
        found["extent_use"] = blocks / extents / _EXTENT_ENTRIES
        # A request fetches its whole prefix at once, so there is nothing left for a layout to gain.
        found["layout_gain"] = 0.0
    elif isinstance(workload, ObjectWorkload) and workload.has_integer_keys:
        follows = np.diff(workload.facts.identities[workload.steps.keys]) == 1
        (_, accuracy), (_, extent_use) = prefetchers = run("lru+prefetch"), run("extent-lru:fetch=true")
        found["mean_run"] = (len(follows) + 1) / (np.count_nonzero(~follows) + 1)
        found["sequential_share"] = ratio(int(follows.sum()), len(follows))
        found["extent_use"] = extent_use and (1 + extent_use * (_EXTENT_ENTRIES - 1)) / _EXTENT_ENTRIES
        found["prefetch_accuracy"] = accuracy
        gains = (ratio(misses - left, misses) or 0 for left, used in prefetchers if (used or 0) >= 0.5)
        found["layout_gain"] = max([0.0, *gains])
    pays = _WHAT_PAYS[(found["policy_gain"] or 0) >= _WORTHWHILE, (found["layout_gain"] or 0) >= _WORTHWHILE]
    return found | {"extent_entries": _EXTENT_ENTRIES, "pays": pays, "note": _NOT_MODELLED}


def _prefetch_accuracy(workload: PrefixWorkload) -> float | None:
    """Of reading ahead, at each block that a prompt reuses, along the request that used it last.

    A run's first block is fetched on demand and its others ahead. What is fetched past its end is never used.
    """
    runs = workload.runs.in_prompts(workload.blocks.lookup_blocks)
    ends = runs.depth.astype(np.int64) + runs.length
    used = int((runs.length - 1).sum(dtype=np.int64))
    wasted = int(np.minimum(workload.blocks.stored_blocks[runs.previous_step] - ends, _PREFETCH_DEPTH).sum())
    return ratio(used, used + wasted)

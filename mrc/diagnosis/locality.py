"""How much of a trace's reuse is in time and how much among neighbours, and so what kind of change can pay."""

from typing import Any

import numpy as np

from mrc.fleet.layout import Layout
from mrc.policies.spec import PolicySpec
from mrc.policies.workload import ObjectWorkload
from mrc.replay.runner import Cell, Runner
from mrc.results import Row, ratio

_EXTENT_ENTRIES = 16
#: A change pays if it can save this share of LRU's misses.
_WORTHWHILE = 0.1
_NOT_MODELLED = "Layout inside a block and page size are not modelled."


def describe_locality(runner: Runner, layout: Layout) -> dict[str, Any]:
    """In one cache with all of the fleet's room."""
    workload, in_bytes = runner.workload, layout.design.in_bytes
    room = sum(layout.design.tiers[own.numbers[-1]].capacity * own.instances for own in layout.placed)
    reuse, rows = runner.reuse(in_bytes), slice(workload.first_scored_row, None)
    total = (
        len(workload.trace) - rows.start
        if isinstance(workload, ObjectWorkload)
        else int(workload.steps.input_tokens[rows].sum())
    )

    def run(policy: str) -> tuple[int, float | None]:
        outcome = runner.run(Cell(PolicySpec.parse(policy), room, in_bytes))
        return total - int(outcome.hits[rows].sum()), ratio(
            outcome.prefetched - outcome.prefetched_unused, outcome.prefetched
        )

    (misses, _), (fewest, _), curve = run("lru"), run("opt"), reuse.curve
    unit = "bytes" if in_bytes else layout.scale.entry_unit
    distances = {
        f"reuse_distance_p{percent}": layout.scale.of(
            max(1, curve.capacity_for(-(-curve.ceiling * percent // 100))), unit
        ).label
        if curve.ceiling
        else None
        for percent in (50, 90)
    }
    spatial: Row = dict.fromkeys(("mean_run", "sequential_share", "extent_use", "prefetch_accuracy", "layout_gain"))
    if not isinstance(workload, ObjectWorkload):
        # A request fetches its whole prefix at once, so there is nothing left for a layout to gain.
        if len(lengths := workload.runs.length.astype(np.int64)):
            extents, blocks = int((-(-lengths // _EXTENT_ENTRIES)).sum()), int(lengths.sum())
            following = 1 - len(lengths) / blocks
            spatial = {
                "mean_run": blocks / len(lengths),
                "sequential_share": following,
                "extent_use": blocks / extents / _EXTENT_ENTRIES,
            }
            spatial |= {"prefetch_accuracy": following, "layout_gain": 0.0}
    elif workload.has_integer_keys:
        follows = np.diff(workload.facts.identities[workload.steps.keys]) == 1
        (ahead, accuracy), (in_extents, extent_use) = run("lru+prefetch"), run("hybrid:fetch=true")
        spatial = {
            "mean_run": (len(follows) + 1) / (np.count_nonzero(~follows) + 1),
            "sequential_share": ratio(int(follows.sum()), len(follows)),
        }
        spatial |= {
            "extent_use": extent_use and (1 + extent_use * (_EXTENT_ENTRIES - 1)) / _EXTENT_ENTRIES,
            "prefetch_accuracy": accuracy,
        }
        gains = (
            ratio(misses - left, misses) or 0
            for left, used in ((ahead, accuracy), (in_extents, extent_use))
            if (used or 0) >= 0.5
        )
        spatial["layout_gain"] = max(0.0, *gains, 0.0)
    policy_gain = ratio(misses - fewest, misses)
    pays = (policy_gain or 0) >= _WORTHWHILE, (spatial["layout_gain"] or 0) >= _WORTHWHILE
    verdict = {(True, True): "hybrid", (True, False): "policy", (False, True): "layout", (False, False): "neither"}[
        pays
    ]
    found = {"reused_share": ratio(curve.ceiling, total), **distances, "policy_gain": policy_gain, **spatial}
    return found | {"extent_entries": _EXTENT_ENTRIES, "pays": verdict, "note": _NOT_MODELLED}

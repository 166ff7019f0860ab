"""How well `mrc diagnose` dates, names and sizes faults that are planted in the tests' plain model of a fleet.

Usage: python3 scripts/run.py scripts.check_diagnosis      Its seeds were not used to set any threshold.
"""

import random
import statistics

import numpy as np

import mrc
from scripts.measuring import print_table
from tests.diagnosis.fleets import DURATION_S, logged

SEEDS = range(2000, 2020)
#: Blocks a node. The second loses about a quarter of the possible hits with no fault at all.
ROOMS = {"Ample": 800, "Tight": 300}


def gap_in(trace):
    return next((row for row in mrc.diagnose(trace)["findings"] if row["kind"] == "reported-gap"), None)


def scores(fault, fleet):
    """For each seed: whether it was dated within 5%, whether it was named, and the error of its size."""
    for seed in SEEDS:
        start_s, settings = random.Random(seed).uniform(0.15, 0.85) * DURATION_S, fleet(seed)
        healthy, trace = logged(seed, **settings), logged(seed, fault, start_s, **settings)
        gap, lost = gap_in(trace) or {}, np.sum(healthy["cached_tokens"]) - np.sum(trace["cached_tokens"])
        late_s = (gap.get("since_s") or np.inf) + trace["time_s"][0].as_py() - start_s
        yield abs(late_s) <= 0.05 * DURATION_S, gap.get("cause") == fault, abs(gap.get("tokens_lost", 0) / lost - 1)


def rows():
    for name, room_blocks in ROOMS.items():

        def fleet(seed, room_blocks=room_blocks):
            return {"room_blocks": room_blocks, "has_nodes": seed % 2}

        gaps = [gap for seed in SEEDS if (gap := gap_in(logged(seed, **fleet(seed))))]
        yield [name, "none", f"{sum(gap['since_s'] is not None for gap in gaps)} raised", f"{len(gaps)} raised", "", ""]
        for fault in ("caching-off", "restart", "routing", "ttl", "capacity"):
            dated, named, errors = zip(*scores(fault, fleet), strict=True)
            close = sum(error <= 0.1 for error in errors)
            yield [name, fault, sum(dated), sum(named), close, f"{statistics.median(errors):.1%}"]


if __name__ == "__main__":
    columns = ["Dated within 5%", "Named", "Sized within a tenth", "Median error of size"]
    print_table(["Cache", f"Fault, in {len(SEEDS)} logs", *columns], rows())

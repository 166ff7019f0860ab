"""Exact LRU on a prefix trace that is read twice: once for its working set, and once for its hits."""

from functools import partial

import numpy as np

from mrc.analysis.comparison import GROUPED_BY
from mrc.analysis.costs import TAIL_SHARES, Tail
from mrc.analysis.large.breakdown import Breakdown
from mrc.analysis.large.chains import Chains, Requests, cuts
from mrc.analysis.large.method import Job
from mrc.analysis.large.prefix_counter import PrefixCounter
from mrc.analysis.result import Findings
from mrc.analysis.summary import drawn_amounts
from mrc.curves.grid import stairs
from mrc.curves.lru import BoundedCurve
from mrc.curves.stacks import ChainStack
from mrc.jit.arrays import Array
from mrc.replay.capacities import Capacity

_MOST_TAIL_COUNTERS = 1 << 26


class PrefixStream:
    def __init__(self, job: Job) -> None:
        self._job, self._requests = job, Requests(job)
        self._chains = Chains(job.timeline.pieces.origin, "Keep only some with --sample 1%.")
        distinct_blocks = 0
        for cut in cuts(job.timeline, Requests.COLUMNS):
            self._requests.add(cut)
            distinct_blocks += int(self._chains.add(cut, np.ones_like(cut.can_recur)).sum())
        self._chains.require_room()
        self.scale = self._requests.scale(distinct_blocks)

    def default_sizes(self) -> list[Capacity]:
        return self.scale.round_sizes()

    def measure(self, capacities: list[Capacity]) -> Findings:
        job, requests = self._job, self._requests
        counter = PrefixCounter(job, [size.amount for size in capacities], drawn_amounts(capacities))
        stack, breakdown = ChainStack(len(self._chains)), Breakdown(job.timeline, len(capacities))
        # For each size, how many requests miss each number of tokens.
        has_tails = len(capacities) * requests.longest_prompt < _MOST_TAIL_COUNTERS
        missed = np.zeros((len(capacities), requests.longest_prompt + 1 if has_tails else 0), np.int64)
        for cut in cuts(job.timeline, GROUPED_BY):
            blocks, piece = cut.blocks, cut.piece
            chains = self._chains.numbers(cut, cut.can_recur)
            runs, ages_us = stack.push(blocks.span_offsets, chains, blocks.span_blocks, piece.time_us)
            hits, seen_before = counter.add(blocks, runs, ages_us, piece.first_scored)
            prompts = blocks.input_tokens[piece.first_scored :]
            breakdown.add(piece, None, partial(_tabulate, np.vstack([hits, seen_before, prompts], dtype=np.float64)))
            for size in range(len(capacities) * has_tails):
                np.add.at(missed[size], prompts - hits[size], 1)
        tariff = requests.tariff(self.scale, counter.new_blocks)
        rows = map(tariff.price, capacities, counter.served, map(_tail, missed))
        measured = [breakdown.measured(row, size) for size, row in enumerate(rows)]
        return Findings(
            tariff,
            no_cache=tariff.price(self.scale.of(0, "blocks"), counter.no_cache),
            measured={policy.text: measured for policy in job.policies},
            lru=BoundedCurve(stairs(counter.grid.capacities, counter.grid.hits)),
            trace=requests.counts,
            windows=breakdown.sums(),
            method={"chains": len(self._chains)},
            shows_no_sharing=requests.shows_no_sharing,
        )


def _tabulate(columns: Array, codes: Array, code_count: int) -> Array:
    codes = codes.astype(np.intp)
    return np.stack([np.bincount(codes, column, code_count) for column in columns], axis=1).astype(np.int64)


def _tail(requests_by_missed: Array) -> Tail:
    if not len(requests_by_missed):
        return None, None
    up_to = np.cumsum(requests_by_missed)
    p90, p99 = np.searchsorted(up_to, np.array(TAIL_SHARES) * up_to[-1]).tolist()
    return p90, p99

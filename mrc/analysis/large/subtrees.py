"""Which requests of a prefix trace are in a sample.

Hashing single blocks would break prefixes. So the tree of prompts is cut below its top, which many requests share.
Every request keeps its way through the top, and a subtree below it, as a rule a conversation, is in or out whole.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mrc.analysis.large.chains import Cut, cuts
from mrc.analysis.large.timeline import Timeline
from mrc.curves.lru import resident_blocks
from mrc.curves.numbering import Numbering, grown, scattered
from mrc.curves.runs import WEIGHT_OF_ONE, Runs, find_runs
from mrc.curves.sampling import Sample, Share, Top
from mrc.jit.arrays import Array
from mrc.trace.blocks import BlockSteps

# No subtree may be more than this share of a sample, but a long conversation should still count as one.
_LARGEST_SHARE, _LONG_CONVERSATION_REQUESTS = 0.01, 1000


def find_top(timeline: Timeline, sample: Sample) -> Top:
    most = _LARGEST_SHARE * timeline.step_count
    top = Top(max(2, round(max(most * sample.rate, min(most, _LONG_CONVERSATION_REQUESTS)))))
    for cut in cuts(timeline):
        chains = cut.blocks.span_chains
        top.count(cut.identities[chains[cut.can_recur[chains]]])
    return top


class Split:
    """A piece, divided into the top and the subtrees."""

    COLUMNS = ("conversation",)

    def __init__(self, cut: Cut, top: Top, sample: Sample) -> None:
        self.cut, blocks = cut, cut.blocks
        identities, can_recur = cut.identities[blocks.span_chains], cut.can_recur[blocks.span_chains]
        self._in_top = top.spans_in(blocks, identities, can_recur)
        below = blocks.span_offsets[:-1] + cut.per_request(self._in_top)
        #: Whether each request goes on to a subtree that others can reach, and what names that.
        self.has_subtree = (below < blocks.span_offsets[1:]) & np.append(can_recur, False)[below]
        self.subtrees = np.append(identities, 0)[below]
        # The other requests go with their conversation, so that a replay finds it whole.
        others = scattered(scattered(cut.piece.first_row + np.arange(len(blocks))))
        if cut.trace.has("conversation"):
            is_logged = (below == blocks.span_offsets[1:]) & cut.trace.table["conversation"].is_valid().to_numpy()
            others = np.where(is_logged, cut.trace.numbers("conversation", np.int64), others)
        self.parts = sample.parts(np.where(self.has_subtree, self.subtrees, others))

    @cached_property
    def top(self) -> BlockSteps:
        """The requests as far as they are counted exactly: in the top, and in blocks that came earlier in the piece."""
        blocks = self.cut.blocks
        return _cut_to(blocks, np.maximum(self.cut.per_request(blocks.span_blocks * self._in_top), self._recent_blocks))

    def with_recent(self, runs: Runs, ages_us: Array) -> tuple[Runs, Array]:
        """A sample's runs, in which the reuses within the piece give way to the exact ones of all requests.

        A sample is worst at these: in a short gap, one sampled conversation more or less multiplies the distance.
        """
        recent, time_us = self._recent_runs, self.cut.piece.time_us
        is_older = runs.depth >= self._recent_blocks[runs.step]
        joined = Runs(*map(np.append, recent, runs.where(is_older)))
        return joined, np.append(time_us[recent.step] - time_us[recent.previous_step], ages_us[is_older])

    @cached_property
    def _recent_runs(self) -> Runs:
        return find_runs(self.cut.blocks)

    @cached_property
    def _recent_blocks(self) -> Array:
        return resident_blocks(self._recent_runs, len(self.cut.blocks), 2**62)

    def spans(self, share: Share) -> Array:
        """Whether each span is kept."""
        return np.asarray(self._in_top | share.holds(self.parts)[self.cut.span_requests])

    def chains(self, is_kept_span: Array | None = None) -> Array:
        """Whether each chain has one of those spans, or by default one in the top."""
        is_kept = np.zeros(len(self.cut.identities), np.bool_)
        is_kept[self.cut.blocks.span_chains[self._in_top if is_kept_span is None else is_kept_span]] = True
        return is_kept

    def weights(self, share: Share) -> Array:
        """A block of the top stands for itself, and a sampled one also for those left out."""
        return np.where(self._in_top, WEIGHT_OF_ONE, round(WEIGHT_OF_ONE / share.rate))

    def blocks(self, share: Share) -> BlockSteps:
        """The sampled requests whole, and the others as far as they are counted exactly."""
        whole = self.cut.blocks
        return _cut_to(whole, np.where(share.holds(self.parts), whole.stored_blocks, self.top.stored_blocks))


class Overlap:
    """How many sampled subtrees are between their first request and their last, on average over all requests."""

    def __init__(self) -> None:
        self._subtrees, self._last_rows = Numbering(), np.zeros(0, np.int64)
        self._rows = self._open_rows = 0

    def __len__(self) -> int:
        return len(self._subtrees)

    def add(self, split: Split, share: Share) -> None:
        rows = np.flatnonzero(split.has_subtree & share.holds(split.parts))
        known, numbers = len(self), self._subtrees.number(split.subtrees[rows])
        self._last_rows = grown(self._last_rows, len(self))
        distinct, firsts = np.unique(numbers, return_index=True)
        rows += self._rows
        before = np.where(distinct < known, self._last_rows[distinct], rows[firsts])
        np.maximum.at(self._last_rows, numbers, rows)
        self._open_rows += int((self._last_rows[distinct] - before).sum())
        self._rows += len(split.parts)

    @property
    def mean(self) -> float:
        return self._open_rows / self._rows


def _cut_to(blocks: BlockSteps, lengths: Array) -> BlockSteps:
    """Only the counts per request change, not the spans."""
    return replace(blocks, stored_blocks=lengths, lookup_blocks=np.minimum(blocks.lookup_blocks, lengths))

"""The chains of a prefix trace in pieces, and the sums that need no cache."""

from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from mrc import memory
from mrc.analysis.costs import PrefixTariff
from mrc.analysis.large.method import Job
from mrc.analysis.large.timeline import Piece, Timeline
from mrc.curves.numbering import Numbering, grown, scattered
from mrc.curves.stacks import CHAIN_STACK_BYTES_PER_CHAIN, MOST_ENTRIES
from mrc.jit.arrays import Array
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.sums import Asked, added
from mrc.replay.capacities import Scale
from mrc.results import Row
from mrc.trace import PrefixTrace
from mrc.trace.blocks import cut_and_name, misplaced_chain

_NO_PLACE = 0


class Cut:
    """A piece in blocks. Its chains are numbered within the piece."""

    def __init__(self, piece: Piece, block_tokens: int, partial_block: bool) -> None:
        assert isinstance(piece.trace, PrefixTrace)
        self.piece, self.trace = piece, piece.trace
        self.blocks, names = cut_and_name(piece.trace, block_tokens, partial_block, first_row=piece.first_row)
        self._ids, hashed = names.ids, scattered(names.ids)
        is_known, shorts = names.short_chains >= 0, slice(len(hashed), len(hashed) + len(names.short_chains))
        #: Per chain: what names it in all pieces, a hash of where it starts, and whether a later request can reach it.
        self.identities, self.places = np.zeros((2, len(self.blocks.chain_depths)), np.int64)
        self.can_recur = np.arange(len(self.identities)) < len(hashed)
        self.identities[: len(hashed)], self.can_recur[shorts] = hashed, is_known
        self.identities[shorts][is_known] = scattered(
            hashed[names.short_chains[is_known]] + names.short_end_tokens[is_known]
        )
        self.places[: len(hashed)] = (
            scattered(np.where(names.parents < 0, 0, hashed[names.parents]) + names.start_tokens) | 1
        )

    @cached_property
    def span_requests(self) -> Array:
        return np.repeat(np.arange(len(self.blocks)), np.diff(self.blocks.span_offsets))

    def per_request(self, per_span: Array) -> Array:
        return np.diff(np.append(0, np.cumsum(per_span))[self.blocks.span_offsets])

    def refuse_misplaced(self, chain: int) -> None:
        offsets, ids, tokens = self.trace.paths()
        row = np.searchsorted(offsets, np.argmax((ids == self._ids[chain]) & (tokens > 0)), side="right")
        raise misplaced_chain(self.trace.origin, self.piece.first_row + int(row), self._ids[chain])


def cuts(timeline: Timeline, columns: Collection[str] | None = ()) -> Iterator[Cut]:
    for piece in timeline.read(None if columns is None else {"input_tokens", "path", *columns}):
        yield Cut(piece, block_tokens(timeline), timeline.rules.partial_block)


def block_tokens(timeline: Timeline) -> int:
    assert isinstance(timeline.stand_in, PrefixWorkload)
    return timeline.stand_in.steps.block_tokens


class Chains:
    """Numbers chains across pieces, and keeps the length of each. `advice` is what to do if they are too many."""

    def __init__(self, origin: str, advice: str) -> None:
        self._numbering, self._origin, self._advice = Numbering(), origin, advice
        self._blocks, self._places = np.zeros(0, np.int32), np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self._numbering)

    def add(self, cut: Cut, is_chosen: Array) -> Array:
        """Take in some of a piece's chains. Returns the blocks that each adds to the working set."""
        chosen = np.flatnonzero(is_chosen & cut.can_recur)
        if growth_bytes := self._numbering.growth_bytes(len(chosen)):
            self.require_room(growth_bytes)
        if len(self) > MOST_ENTRIES:
            raise memory.TooLargeError(f"{self._origin} has over {MOST_ENTRIES:,} chains. {self._advice}")
        numbers = self._numbering.number(cut.identities[chosen])
        self._blocks, self._places = grown(self._blocks, len(self)), grown(self._places, len(self))
        has_moved = (self._places[numbers] != _NO_PLACE) & (self._places[numbers] != cut.places[chosen])
        if has_moved.any():
            cut.refuse_misplaced(chosen[has_moved][0])
        self._places[numbers] = cut.places[chosen]
        new_blocks = np.diff(cut.blocks.chain_offsets) * is_chosen
        new_blocks[chosen] = np.maximum(new_blocks[chosen] - self._blocks[numbers], 0)
        self._blocks[numbers] += new_blocks[chosen].astype(np.int32)
        return np.asarray(new_blocks)

    def numbers(self, cut: Cut, is_chosen: Array) -> Array:
        """For each span, the number of a chain that was added, or -1."""
        numbers, chosen = np.full(len(is_chosen), -1, np.int32), is_chosen & cut.can_recur
        numbers[chosen] = self._numbering.number(cut.identities[chosen])
        return np.asarray(numbers[cut.blocks.span_chains])

    def require_room(self, other_bytes: int = 0) -> None:
        what = f"Keeping {len(self):,} chains of {self._origin}"
        memory.require(other_bytes + len(self) * CHAIN_STACK_BYTES_PER_CHAIN, what, self._advice)


class Requests:
    """Sums over all requests."""

    COLUMNS = ("output_tokens", "model")

    def __init__(self, job: Job) -> None:
        self._job, self._models = job, set[str | None]()
        self.asked, self.longest_prompt, self.largest_tokens = Asked(), 0, 0
        self._input_tokens, self._has_paths = 0, False
        self._output_tokens: int | None = None

    def add(self, cut: Cut) -> None:
        inputs, outputs = cut.blocks.input_tokens, cut.trace.numbers("output_tokens", np.int64)
        self.asked = added(self.asked, Asked.of(inputs[cut.piece.first_scored :], outputs[cut.piece.first_scored :]))
        self.longest_prompt = max(self.longest_prompt, int(inputs.max()))
        self.largest_tokens = max(self.largest_tokens, int(cut.blocks.stored_tokens.max()))
        self._input_tokens += int(inputs.sum())
        if cut.trace.has("output_tokens"):
            self._output_tokens = (self._output_tokens or 0) + int(outputs.sum())
        self._models.update(cut.trace.labels("model")[1])
        self._has_paths |= bool(cut.places.any())

    @property
    def counts(self) -> Row:
        tokens = {"input_tokens": self._input_tokens, "output_tokens": self._output_tokens}
        return {"requests": self._job.timeline.step_count} | tokens

    @property
    def shows_no_sharing(self) -> bool:
        return self._input_tokens > 0 and not self._has_paths

    def scale(self, distinct_blocks: int) -> Scale:
        tokens, hardware = block_tokens(self._job.timeline), self._job.hardware
        block_bytes = tokens * hardware.node.kv_bytes_per_token(hardware.tier)
        return Scale("blocks", distinct_blocks, distinct_blocks * block_bytes, block_bytes, tokens)

    def tariff(self, scale: Scale, new_blocks: int) -> PrefixTariff:
        duration_s, models = self._job.timeline.scored_duration_s, len(self._models - {None})
        return PrefixTariff(self._job.hardware, scale, duration_s, self.asked, new_blocks, models)

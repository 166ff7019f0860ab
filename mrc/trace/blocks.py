"""A prefix trace at one block size, as arrays for kernels.

Each request becomes a few spans, and a span is the first blocks of one chain. Nothing here is per block.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mrc.errors import MrcError
from mrc.jit import kernel
from mrc.jit.arrays import Array
from mrc.trace.types import PrefixTrace, dense_ids


@dataclass(frozen=True)
class BlockSteps:
    block_tokens: int
    #: Request r has the spans from span_offsets[r] up to span_offsets[r + 1], head first.
    span_offsets: Array
    span_chains: Array
    span_blocks: Array
    #: Chain c has the keys from chain_offsets[c] up to chain_offsets[c + 1].
    chain_offsets: Array
    #: The position in a prompt of each chain's first block.
    chain_depths: Array
    #: Per request: the blocks that it leaves in a cache, reply included, and those of its prompt, which it looks up.
    stored_blocks: Array
    lookup_blocks: Array
    input_tokens: Array
    stored_tokens: Array

    def __len__(self) -> int:
        return len(self.input_tokens)

    @property
    def key_count(self) -> int:
        return int(self.chain_offsets[-1])

    @cached_property
    def largest_step(self) -> int:
        return int(self.stored_blocks.max())

    def hit_tokens(self, resident_blocks: Array) -> Array:
        """What each request's leading resident blocks are worth. A short block counts its real tokens."""
        hit_blocks = np.minimum(resident_blocks, self.lookup_blocks).astype(np.int64)
        return np.asarray(np.minimum(hit_blocks * self.block_tokens, self.input_tokens))


class ChainNames(NamedTuple):
    """What the chains of a `BlockSteps` stand for: first the trace's chains, then short blocks, then unshared tails."""

    #: Of the trace's chains: the id, the number of the parent or -1, and the token at which it starts.
    ids: Array
    parents: Array
    start_tokens: Array
    #: Of short blocks: the number of the chain that holds the last token, or -1 if unshared, and where that token ends.
    short_chains: Array
    short_end_tokens: Array


def cut_into_blocks(
    trace: PrefixTrace, block_tokens: int, *, partial_block: bool = False, without_last_output: bool = False
) -> BlockSteps:
    """Cut every request into blocks. Prompt tokens that a path does not cover are shared with no one.

    Engines hold no state for the last token that they sample; `without_last_output` leaves it out.
    """
    return cut_and_name(trace, block_tokens, partial_block, without_last_output)[0]


def cut_and_name(
    trace: PrefixTrace, block_tokens: int, partial_block: bool, without_last_output: bool = False, first_row: int = 0
) -> tuple[BlockSteps, ChainNames]:
    """The same for a piece that comes after `first_row` rows, with what ties its chains to those of other pieces."""
    offsets, chain_ids, tokens = trace.paths()
    if not tokens.all():
        kept = tokens > 0
        offsets, chain_ids, tokens = np.append(0, np.cumsum(kept))[offsets], chain_ids[kept], tokens[kept]
    chains, names = dense_ids(chain_ids)
    input_tokens = trace.numbers("input_tokens", np.int64)
    path_tokens = np.diff(np.append(0, np.cumsum(tokens))[offsets])
    stored_tokens = np.maximum(input_tokens, path_tokens - without_last_output)
    if stored_tokens.max() >= 2**31:
        row = first_row + stored_tokens.argmax() + 1
        raise MrcError(f"{trace.origin}, row {row}: the path is longer than 2**31 tokens.")

    short_chains, shorts = np.full(len(trace), -1, np.int32), np.zeros(0, np.int64)
    if partial_block:
        is_short = stored_tokens % block_tokens > 0
        is_known = is_short & (path_tokens >= stored_tokens)
        identity = -1 - np.arange(len(trace))
        identity[is_known] = chains[offsets[1:][is_known] - 1].astype(np.int64) << 31 | stored_tokens[is_known]
        numbers, distinct = dense_ids(identity[is_short])
        short_chains[is_short], shorts = len(names) + numbers, distinct.to_numpy()
    chain_count = max(len(names), int(short_chains.max()) + 1)

    span_offsets, span_chains, span_blocks, chain_blocks, chain_depths, places, misplaced = _cut(
        offsets, chains, tokens, stored_tokens, short_chains, chain_count, block_tokens
    )
    if misplaced >= 0:
        row = first_row + int(np.searchsorted(offsets, misplaced, side="right"))
        raise misplaced_chain(trace.origin, row, chain_ids[misplaced])
    stored_blocks = stored_tokens // block_tokens + (short_chains >= 0)
    blocks = BlockSteps(
        block_tokens=block_tokens,
        span_offsets=span_offsets,
        span_chains=span_chains,
        span_blocks=span_blocks,
        chain_offsets=np.append(0, np.cumsum(chain_blocks, dtype=np.int64)),
        chain_depths=chain_depths,
        stored_blocks=stored_blocks,
        lookup_blocks=np.where(stored_tokens == input_tokens, stored_blocks, input_tokens // block_tokens),
        input_tokens=input_tokens,
        stored_tokens=stored_tokens,
    )
    places, low_bits = places[: len(names)], 2**31 - 1
    return blocks, ChainNames(names.to_numpy(), (places >> 31) - 2, places & low_bits, shorts >> 31, shorts & low_bits)


def misplaced_chain(origin: str, row: int, chain_id: int) -> MrcError:
    return MrcError(
        f"{origin}, row {row} in time order: chain {chain_id} starts at another place in the tree than in an earlier "
        "row. Chain ids are local to a file; to join traces, give all the files to mrc."
    )


@kernel
def _cut(
    offsets: Array,
    chains: Array,
    tokens: Array,
    stored_tokens: Array,
    short_chains: Array,
    chain_count: int,
    block_tokens: int,
) -> tuple[Array, Array, Array, Array, Array, Array, int]:
    requests = len(stored_tokens)
    span_offsets = np.zeros(requests + 1, np.int64)
    span_chains = np.zeros(len(chains) + 2 * requests, np.int32)
    span_blocks = np.zeros(len(span_chains), np.int32)
    chain_blocks = np.zeros(chain_count + requests, np.int32)
    chain_depths = np.zeros(len(chain_blocks), np.int32)
    # The parent chain and start token that each chain was first seen with, packed and made non-zero.
    places = np.zeros(chain_count, np.int64)
    spans = 0
    misplaced = -1
    for request in range(requests):
        start = 0
        parent = -1
        last_entry = offsets[request + 1]
        # After the path's entries come two more: the tokens that it does not cover, and the short block.
        for entry in range(offsets[request], last_entry + 2):
            end = stored_tokens[request]
            if entry < last_entry:
                chain = chains[entry]
                place = (parent + 2) << 31 | start
                if places[chain] != 0 and places[chain] != place and misplaced < 0:
                    misplaced = entry
                places[chain] = place
                parent = chain
                end = min(end, start + tokens[entry])
            elif entry == last_entry:
                chain = chain_count
                if end // block_tokens > start // block_tokens:
                    chain_count += 1
            else:
                chain = short_chains[request]
                if chain >= 0:
                    end += block_tokens
            blocks = end // block_tokens - start // block_tokens
            if blocks > 0:
                span_chains[spans] = chain
                span_blocks[spans] = blocks
                spans += 1
                chain_blocks[chain] = max(chain_blocks[chain], blocks)
                chain_depths[chain] = start // block_tokens
            start = end
        span_offsets[request + 1] = spans
    used_chains = chain_blocks[:chain_count], chain_depths[:chain_count]
    return span_offsets, span_chains[:spans], span_blocks[:spans], used_chains[0], used_chains[1], places, misplaced

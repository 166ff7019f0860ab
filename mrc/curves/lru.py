"""The exact LRU curve at every size."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from mrc.curves.runs import Runs
from mrc.jit import inplace_kernel, kernel
from mrc.jit.arrays import Array
from mrc.trace.blocks import BlockSteps


class Curve(NamedTuple):
    """Hits against capacity. From `capacities[i]` on, they are `hits[i]` and grow by `slopes[i]` a unit."""

    capacities: Array
    hits: Array
    slopes: Array

    @classmethod
    def of_runs(cls, runs: Runs, blocks: BlockSteps) -> "Curve":
        """Hit tokens against blocks, for runs that lie in prompts."""
        corners, bends = corners_of_runs(runs, blocks)
        order = np.argsort(corners)
        corners, slopes = corners[order], np.cumsum(bends[order])
        return cls(corners, np.append(0, np.cumsum(np.diff(corners) * slopes[:-1])), slopes)

    @classmethod
    def of_distances(cls, distances: Array) -> "Curve":
        """Hit accesses against objects or bytes. Negative distances never hit."""
        longest = int(distances.max(initial=0))
        if longest <= len(distances):
            capacities, counts = np.arange(longest + 1), _histogram(distances, longest)
        else:
            capacities, counts = np.unique(np.append(0, distances[distances >= 0]), return_counts=True)
            counts[0] -= 1
        return cls(capacities, np.cumsum(counts), np.zeros(len(counts), np.int64))

    @property
    def ceiling(self) -> int:
        return int(self.hits[-1])

    def hits_at(self, capacity: ArrayLike) -> Array:
        corner = np.searchsorted(self.capacities, capacity, side="right") - 1
        return np.asarray(self.hits[corner] + self.slopes[corner] * (capacity - self.capacities[corner]))

    def capacity_for(self, hits: int) -> int:
        """The smallest capacity with at least `hits`, which may not exceed the ceiling."""
        reached = int(np.searchsorted(self.hits, hits))
        if reached == 0 or self.slopes[reached - 1] == 0:
            return int(self.capacities[reached])
        return int(self.capacities[reached - 1] - (self.hits[reached - 1] - hits) // self.slopes[reached - 1])


class KnownCurve(Protocol):
    @property
    def curve(self) -> Curve: ...

    def is_exact(self, capacity: int) -> bool: ...


class BoundedCurve(NamedTuple):
    """LRU's hits on a grid of capacities, which one pass gives from some capacity up."""

    curve: Curve
    smallest_exact: float = 0

    def is_exact(self, capacity: int) -> bool:
        return capacity >= self.smallest_exact


def corners_of_runs(runs: Runs, blocks: BlockSteps) -> tuple[Array, Array]:
    """The capacities at which the slope of hit tokens changes, in no order, and by how much."""
    ends = runs.distance + runs.length
    end_tokens = (runs.depth + runs.length.astype(np.int64)) * blocks.block_tokens
    shortfall = end_tokens - blocks.input_tokens[runs.step]
    is_short = shortfall > 0
    per_block = np.full(len(ends), blocks.block_tokens)
    corners = np.concatenate([[0], runs.distance, ends, ends[is_short] - 1, ends[is_short]])
    return corners, np.concatenate([[0], per_block, -per_block, -shortfall[is_short], shortfall[is_short]])


def resident_blocks(runs: Runs, request_count: int, capacity_blocks: int) -> Array:
    """How many leading blocks of each request an LRU cache holds when the request arrives."""
    held = np.clip(capacity_blocks - runs.distance, 0, runs.length)
    return np.bincount(runs.step, held, request_count).astype(np.int64)


def resident_by_capacity(runs: Runs, request_count: int, capacities_blocks: Array) -> Array:
    """`resident_blocks` with a row for each capacity."""
    resident = np.zeros((len(capacities_blocks), request_count), np.int64)
    _add_resident(runs, capacities_blocks, resident)
    return resident


@inplace_kernel
def _add_resident(runs: Runs, capacities: Array, resident: Array) -> None:
    for size in range(len(capacities)):
        for run in range(len(runs.step)):
            resident[size, runs.step[run]] += max(0, min(capacities[size] - runs.distance[run], runs.length[run]))


@kernel
def _histogram(distances: Array, longest: int) -> Array:
    counts = np.zeros(longest + 1, np.int32)
    for distance in distances:
        if distance >= 0:
            counts[distance] += 1
    return counts

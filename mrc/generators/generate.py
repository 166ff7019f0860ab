"""From a recipe to the rows of its trace."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.generators.dice import Dice
from mrc.generators.merge import in_time_order
from mrc.generators.recipe import Recipe
from mrc.generators.token_loop import TokenLoop
from mrc.generators.workload import Setting


def setting_of(recipe: Recipe, place: int) -> Setting:
    # Dice go by name, so adding a workload leaves the others as they were.
    workload = recipe.workloads[place]
    dice = Dice.seeded(recipe.seed).named(workload.name)
    return Setting(dice, recipe.scale, recipe.end_s, recipe.events_of(workload), place, len(recipe.workloads))


def tables(recipe: Recipe, origin: str) -> Iterator[pa.Table]:
    """The trace in pieces, in time order."""
    if recipe.token_loop:
        yield from _untimed(recipe, recipe.token_loop)
        return
    streams = [workload.batches(setting_of(recipe, place)) for place, workload in enumerate(recipe.workloads)]
    rows = 0
    for table in in_time_order(streams, recipe.end_s, recipe.requests or math.inf):
        rows += len(table)
        if recipe.hash_block_tokens:
            block_tokens = np.full(len(table), recipe.hash_block_tokens, np.int32)
            table = table.append_column("hash_block_tokens", [block_tokens])
        yield table
    if rows < (recipe.requests or 1):
        wanted = f"the {recipe.requests:,} asked for" if recipe.requests else "one in its duration"
        raise MrcError(f"{origin}: the traffic ends after {rows:,} rows, short of {wanted}. Raise its rate or `end`.")


def _untimed(recipe: Recipe, loop: TokenLoop) -> Iterator[pa.Table]:
    if recipe.requests is None:
        yield from (batch.rows for batch in loop.batches(setting_of(recipe, 0)))
        return
    rows_left, pieces = recipe.requests, loop.tables(setting_of(recipe, 0), math.inf)
    while rows_left:
        yield (table := next(pieces).slice(0, rows_left))
        rows_left -= len(table)

"""Small recipes, and ways to look at their traces."""

import numpy as np
import polars as pl

import mrc
from mrc.generators.fitting.follow_ups import Matches
from mrc.generators.fitting.lru_stats import LruStats
from mrc.generators.recipe import Recipe
from mrc.options.tables import keys_of

EVENTS = keys_of(Recipe)["event"].sections
PLAIN = {"name": "plain", "arrivals": {"rate": 1}, "message_tokens": 64, "reply_tokens": 128}


def recipe(duration="2h", events=(), **keys):
    return {"duration": duration, "workload": [PLAIN | keys], "event": list(events)}


def frame(trace):
    """The rows, with each one's turn, the gap before it, and its hit tokens in an unbounded cache."""
    lru = LruStats(trace)
    return pl.from_arrow(trace.table).with_columns(
        hit_tokens=Matches.of(lru).blocks * lru.blocks.block_tokens,
        turn=pl.int_range(pl.len()).over("conversation"),
        gap_s=pl.col("time_s").diff().over("conversation"),
    )


def rows(*args, **keys):
    return frame(mrc.synth(recipe(*args, **keys)))


def hit_ratio(rows, start_s=0, end_s=np.inf):
    window = rows.filter(pl.col("time_s").is_between(start_s, end_s, closed="left"))
    return window["hit_tokens"].sum() / window["input_tokens"].sum()


def zipf_exponent(ranks, top=50):
    """The slope of the most popular ranks' counts on log scales."""
    counts = np.sort(np.unique(ranks, return_counts=True)[1])[::-1][:top]
    return -np.polyfit(np.log(np.arange(1, len(counts) + 1)), np.log(counts), 1, w=np.sqrt(counts))[0]

"""Who wins: ranks, means with their intervals over seeds, and each policy's worst case."""

import polars as pl

from mrc.results import Row

CONFIDENCE = 0.95
_CONTEST = ["trace", "system", "size_given"]
#: Averaged over seeds, where a table has them.
_MEASURES = (
    *("capacity", "capacity_bytes", "miss_ratio", "miss_reduction", "gap_to_opt", "gap_closed", "usd_saved"),
    *("usd_saved_over_lru", "usd_per_mtok", "system_hit_ratio", "effective_latency_ns", "prefetched_bytes"),
    *("ttft_p99_s", "tpot_p99_s", "conversation_mean_s", "refused_requests", "step_p99_s", "rank"),
)
_GAINS = ("rank", "miss_reduction", "gap_to_opt", "usd_saved", "usd_saved_over_lru")


def find_standings(table: pl.DataFrame) -> tuple[list[Row], list[Row], list[Row]]:
    """By policy, by size and by cell. Every trace, system and size weighs the same. Offline policies get no rank."""
    online_misses = pl.when(~pl.col("is_offline")).then("miss_ratio")
    ranked = table.drop_nulls("miss_ratio").with_columns(
        rank=online_misses.rank("average").over([*_CONTEST, "seed"]),
        is_first=online_misses == online_misses.min().over([*_CONTEST, "seed"]),
    )
    measures = [name for name in _MEASURES if name in ranked.columns]
    means = _over_seeds(ranked, [*_CONTEST, "policy"], measures)
    worst = (
        means.drop_nulls("miss_reduction")
        .sort("miss_reduction", maintain_order=True)
        .unique("policy", keep="first", maintain_order=True)
        .select("policy", pl.col(*_CONTEST, "miss_reduction").name.prefix("worst_"))
    )
    totals = ranked.group_by("policy").agg(pl.col("is_offline").first(), cells=pl.len(), run_s=pl.col("run_s").sum())
    overall = (
        _over_seeds(ranked, ["policy"], [*_GAINS, "is_first"])
        .rename({"is_first": "first_share"})
        .join(totals, "policy", maintain_order="left")
        .join(worst, "policy", "left", maintain_order="left")
        .sort("rank", -pl.col("miss_reduction"), nulls_last=True, maintain_order=True)
    )
    mean_size = pl.coalesce("capacity_bytes", "capacity").mean().over("size_given")
    by_size = _over_seeds(ranked.sort(mean_size, maintain_order=True), ["size_given", "policy"], list(_GAINS))
    return overall.to_dicts(), by_size.to_dicts(), means.to_dicts()


def _over_seeds(ranked: pl.DataFrame, by: list[str], measures: list[str]) -> pl.DataFrame:
    """Student's interval around the mean of the seeds' own means, since the cells of one seed are not independent."""
    per_seed = ranked.group_by([*by, "seed"], maintain_order=True).agg(pl.col(measures).mean())
    bounded = [name for name in ("miss_ratio", "miss_reduction") if name in measures]
    means = per_seed.group_by(by, maintain_order=True).agg(
        pl.col(measures).mean(), pl.col(bounded).std().name.suffix("_margin"), seeds=pl.len()
    )
    factors = {count: _margin_factor(count) for count in set(means["seeds"])}
    factor = pl.Series([factors[count] for count in means["seeds"]], dtype=pl.Float64)
    return means.with_columns(pl.col(f"{name}_margin") * factor for name in bounded)


def _margin_factor(seed_count: int) -> float | None:
    if seed_count < 2:
        return None
    from scipy.special import stdtrit

    return float(stdtrit(seed_count - 1, (1 + CONFIDENCE) / 2) / seed_count**0.5)

"""Fit the generators `moe` and `decode` to the captures in traces/, and compare their LRU curves.

The fit matches statistics of the routing and the attention. No cache policy's result enters it.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from scipy.optimize import least_squares

import mrc
from mrc.generators.recipe import parse_recipe
from mrc.generators.sources import load_document
from mrc.trace import read_trace
from mrc.trace.routing import KEYS_PER_LAYER

TRACES = Path(__file__).resolve().parent.parent / "traces"


def overlaps(is_used: np.ndarray, *lag_groups: tuple[int, ...]) -> list[float]:
    """The share of a token's choices that the token so many before it also made."""
    shares = [[(is_used[lag:] & is_used[:-lag]).sum() / is_used[lag:].sum() for lag in lags] for lags in lag_groups]
    return [float(np.mean(group)) for group in shares]


def decoded(trace) -> pl.DataFrame:
    return pl.from_arrow(trace.table).filter(pl.col("phase") == "decode")


def routing_statistics(trace) -> dict[str, float]:
    rows = decoded(trace)
    layers, ids = np.divmod(rows["key"].to_numpy(), KEYS_PER_LAYER)
    tokens = (rows["step"].rank("dense").to_numpy() - 1) // (layers.max() + 1)
    is_used = np.zeros((tokens.max() + 1, layers.max() + 1, ids.max() + 1), bool)
    is_used[tokens, layers, ids] = True
    skews = is_used.mean(0).std(1)
    scaled = np.moveaxis((is_used - is_used.mean(0)) / (is_used.std(0) + 1e-9), 0, -1)
    partners = (scaled[:-1] @ np.swapaxes(scaled[1:], 1, 2)).max(1) / len(is_used)
    lags = {"1-2": (1, 2), "3-8": (3, 4, 5, 6, 7, 8), "32": (31, 32), "128": (127, 128), "512": (511, 512)}
    return {
        "spread of popularity": skews.mean(),
        "its spread between layers": skews.std(),
        "correlation with the best partner in the layer before": partners.mean(),
    } | dict(zip((f"overlap at lag {name}" for name in lags), overlaps(is_used, *lags.values()), strict=True))


def attention_statistics(trace) -> dict[str, float]:
    rows = decoded(trace)
    layers, users, heads = (
        rows[name].cast(pl.String).rank("dense").to_numpy() - 1 for name in ("layer", "tenant", "head")
    )
    tokens, positions = (rows["step"].rank("dense").to_numpy() - 1) // (layers.max() + 1), rows["position"].to_numpy()
    places = tokens, layers * (heads.max() + 1) + heads, users, positions
    is_used = np.zeros([axis.max() + 1 for axis in places], bool)
    is_used[places] = True
    newest = np.maximum.reduceat(positions, np.flatnonzero(np.diff(tokens, prepend=-1)))[tokens]
    distances = newest - positions
    far_shares = np.sort(np.bincount(places[1], (distances >= 32) & (positions > 0)) / np.bincount(places[1]))
    fresh, before = is_used[1:] & ~is_used[:-1], is_used[:-1]
    lags = 1, 2, 4, 16, 64, 128
    return {
        "heads that read the first block": is_used[..., 0].mean(),
        "reads within 4 blocks": (distances < 4).mean(),
        "reads within 8 blocks": (distances < 8).mean(),
        "far reads of the three quarters of heads with fewest": far_shares[: round(len(far_shares) * 0.75)].mean(),
        "far reads of the other heads": far_shares[round(len(far_shares) * 0.75) :].mean(),
        "new reads beside one of the token before": (fresh & (np.roll(before, 1, -1) | np.roll(before, -1, -1))).sum()
        / fresh.sum(),
        "share of the context ever read": is_used.any(0).mean(),
    } | dict(zip((f"overlap at lag {lag}" for lag in lags), overlaps(is_used, *((lag,) for lag in lags)), strict=True))


#: By preset: the capture, the settings that give its geometry, the statistics, and the keys to fit with their bounds.
CASES = {
    "moe": (
        "granite-routing.parquet",
        {"model": "granite-3.1-1b-a400m", "tokens": 1920},
        routing_statistics,
        {"skew": (0, 3), "skew_spread": (0, 1), "stickiness": (0, 0.95), "layer_correlation": (0, 0.95)}
        | {"topic_pull": (0, 3), "topic_tokens": (4, 2000)},
    ),
    "decode": (
        "smollm2-attention.parquet",
        {"model": "smollm2-135m", "users": 2, "layers": 6, "context_tokens": 7936, "block_tokens": 16, "tokens": 256},
        attention_statistics,
        {"anchor_pull": (-20, 5), "window_slope": (0, 6), "hitter_spread": (0, 5), "hitter_tokens": (8, 2000)}
        | {"retrieval_pull": (-25, 0), "streaming_pull": (-25, 0), "stickiness": (0, 0.95), "drift": (0, 8)},
    ),
}


def lru_points(traces: list, sizes: list[int]) -> list[np.ndarray]:
    curves = (mrc.analyze(trace, policy="lru", sizes=sizes, phase="decode").curves for trace in traces)
    return [100 * curve["hit_ratio"].to_numpy() for curve in curves]


def compare(preset: str, *, fit: bool) -> None:
    file, geometry, measure, bounds = CASES[preset]
    capture = read_trace(TRACES / file)
    wanted, defaults = measure(capture), parse_recipe(*load_document(preset)).workloads[0]
    values = np.array([getattr(defaults, name) for name in bounds], float)

    def generate(values: np.ndarray):
        whole = {
            name: round(value) if name == "hitter_tokens" else value for name, value in zip(bounds, values, strict=True)
        }
        return mrc.synth(preset, set=geometry | whole)

    def errors(values: np.ndarray) -> np.ndarray:
        return np.subtract(list(measure(generate(values)).values()), list(wanted.values()))

    if fit:
        # Each key's range is mapped onto 1 to 2, where one relative step suits them all.
        low, high = np.array(list(bounds.values())).T
        start, settings = 1 + (values - low) / (high - low), {"bounds": (1, 2), "diff_step": 0.015, "max_nfev": 12}
        found = least_squares(lambda scaled: errors(low + (scaled - 1) * (high - low)), start, **settings)
        values = low + (found.x - 1) * (high - low)
    generated = generate(values)
    print(f"\n{preset}: " + ", ".join(f"{name} = {value:.3g}" for name, value in zip(bounds, values, strict=True)))
    print("\n| Statistic | Capture | Generator |\n|---|--:|--:|")
    for (name, real), made in zip(wanted.items(), measure(generated).values(), strict=True):
        print(f"| {name} | {real:.3f} | {made:.3f} |")
    keys = decoded(capture)["key"].n_unique()
    sizes = [keys * part // 20 for part in range(1, 21)]
    gaps = np.abs(np.subtract(*lru_points([capture, generated], sizes)))
    print(f"\nLRU at 20 even sizes up to {keys:,} entries: {gaps.mean():.2f} points apart, {gaps.max():.2f} at worst.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="search for new values, starting from the defaults")
    parser.add_argument("--preset", choices=CASES, action="append")
    arguments = parser.parse_args()
    for name in arguments.preset or CASES:
        compare(name, fit=arguments.fit)

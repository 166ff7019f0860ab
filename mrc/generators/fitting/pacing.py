"""Estimates of when conversations start, how long they pause and how many turns they last.

A trace cuts conversations off at both ends. Long gaps are then seen too seldom, late conversations look short, and
those under way at the start look new. Each estimate corrects for its part of that.
"""

import numpy as np

from mrc.generators.distribution import share_below
from mrc.generators.fitting.follow_ups import FollowUps
from mrc.generators.fitting.rate_shape import rate_shape
from mrc.generators.keys import Document
from mrc.generators.rng import Flags, Floats, Ints

_PAUSE_SHARE = 0.1
_SHORTEST_GAP_S = 0.001
# No gap counts for more than this many, however few requests came early enough to show one so long.
_HEAVIEST_GAP = 4
_COHORT_SHARE, _LEAST_COHORT = 0.02, 8


def percentiles(values: Floats | Ints, names: str, least: float, weights: Floats | None = None) -> Document:
    """A distribution's table, with the keys in `names`."""
    shares = [{"min": 0, "max": 1}[name] if name[0] == "m" else share_below(name) for name in names.split()]
    found = np.quantile(values, shares, weights=weights, method="inverted_cdf")
    return {name: max(float(value), least) for name, value in zip(names.split(), found, strict=True)}


class Pacing:
    def __init__(self, time_s: Floats, follow_ups: FollowUps) -> None:
        self._time_s, self._follow_ups = time_s - time_s[0], follow_ups
        self.duration_s = float(self._time_s[-1]) * (1 + 1 / len(time_s))
        follows = ~follow_ups.opens
        self._gaps_s = np.sort((time_s - time_s[follow_ups.previous])[follows])
        could_show = np.searchsorted(self._time_s, self.duration_s - self._gaps_s, "right") / len(time_s)
        self._weights = 1 / np.maximum(could_show, 1 / _HEAVIEST_GAP)
        at_once = np.count_nonzero(follow_ups.opens & (self._time_s == 0))
        self._cohort = at_once if at_once >= max(_LEAST_COHORT, _COHORT_SHARE * follow_ups.opens.sum()) else 0
        #: After this, a request that looks new most likely is.
        self._settled_s = 0.0
        if follows.any() and not self._cohort:
            self._settled_s = min(percentiles(self._gaps_s, "p95", 0, self._weights)["p95"], self.duration_s / 2)

    @property
    def surely_opens(self) -> Flags:
        opens = self._follow_ups.opens & (self._time_s >= self._settled_s)
        return opens if opens.any() else self._follow_ups.opens

    def _gaps_within(self, span_s: Floats) -> Floats:
        """The share of all gaps that are no longer than each span."""
        if not len(self._gaps_s):
            return np.ones(len(span_s))
        shares = np.append(0, np.cumsum(self._weights)) / self._weights.sum()
        return np.asarray(shares[np.searchsorted(self._gaps_s, span_s, "right")])

    def gaps(self) -> Document:
        """The keys `think`, `pause_share` and `pause`."""
        if not len(self._gaps_s):
            return {}
        split = int(np.searchsorted(np.cumsum(self._weights), (1 - _PAUSE_SHARE) * self._weights.sum()))
        short, long = slice(None, split + 1), slice(split, None)
        return {
            "think": percentiles(self._gaps_s[short], "p10 p50 p90 max", _SHORTEST_GAP_S, self._weights[short]),
            "pause_share": _PAUSE_SHARE,
            "pause": percentiles(self._gaps_s[long], "p10 p50 p90 max", _SHORTEST_GAP_S, self._weights[long]),
        }

    def turns(self) -> Document:
        """By the product-limit method: a turn counts as a chance to go on only as far as a follow-up could be seen."""
        follow_ups = self._follow_ups
        if not len(self._gaps_s):
            return {}
        is_whole = np.isin(follow_ups.conversation, follow_ups.conversation[self.surely_opens])
        turn = follow_ups.turn[is_whole]
        chances = np.bincount(turn, self._gaps_within(self.duration_s - self._time_s[is_whole]))
        went_on = np.append(np.bincount(turn)[1:], 0)
        ended_by = 1 - np.cumprod(np.minimum(went_on / np.maximum(chances, 1e-9), 1))
        # Draws are rounded, so turn k ends where the continuous distribution passes k + 1/2.
        shares, counts = np.append(0, ended_by), np.arange(len(ended_by) + 1) + 0.5
        table = {name: float(np.interp(share_below(name), shares, counts)) for name in ("p50", "p75", "p90", "p99")}
        if table["p50"] < 1.5:
            single = min(max(round(100 * ended_by[0]), 50), 99)
            table = {f"p{single}": 1.49} | {name: count for name, count in table.items() if int(name[1:]) > single}
            table |= {"p999": float(np.interp(0.999, shares, counts))} if len(table) < 3 else {}
        else:
            table = {"p10": float(np.interp(0.1, shares, counts))} | table
        return {"turns": table | {"max": float(follow_ups.turn.max() + 1)}}

    def arrivals(self) -> Document:
        follow_ups, time_s = self._follow_ups, self._time_s
        arrivals: Document = {}
        starts_s = time_s[follow_ups.opens]
        if self._cohort:
            arrivals["cohort"] = {"size": self._cohort, "every": self.duration_s}
            starts_s = starts_s[self._cohort :]
        elif len(self._gaps_s):
            spans_s = np.bincount(follow_ups.conversation, (time_s - time_s[follow_ups.previous]) * ~follow_ups.opens)
            arrivals["lead_in"] = min(float(np.quantile(spans_s, 0.999)), self.duration_s)
            starts_s = self._without_stragglers(starts_s)
        if len(starts_s):
            arrivals |= {"rate": len(starts_s) / self.duration_s} | rate_shape(starts_s, self.duration_s)
        return arrivals

    def _without_stragglers(self, starts_s: Floats) -> Floats:
        """Drop as many early starts as there should be follow-ups to requests from before the trace."""
        time_s, opens = self._time_s, self._follow_ups.opens
        is_early = time_s < self._settled_s
        stragglers = np.mean(~opens[~is_early]) * (1 - self._gaps_within(time_s))

        def early_excess(counts: Floats) -> float:
            late_rate = counts[~is_early].sum() / (self.duration_s - self._settled_s)
            return float(counts[is_early].sum() - late_rate * self._settled_s)

        # A trace that begins with no conversations under way shows no excess of early starts, and loses none.
        shown = np.clip(early_excess(opens.astype(np.float64)) / max(early_excess(stragglers), 1), 0, 1)
        truly_new = np.maximum.accumulate(np.floor(np.cumsum(opens - shown * stragglers)[opens]))
        return np.compress(np.diff(truly_new, prepend=-np.inf) > 0, starts_s)

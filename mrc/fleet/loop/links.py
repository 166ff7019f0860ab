"""Links that queue. Each direction of each link is a lane, which carries one transfer at a time in order."""

from typing import NamedTuple, Self

import numpy as np

from mrc.fleet.loop.params import FleetParams
from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import mix

READ, WRITE = range(2)
LINK = record(
    i8="sharing_ranks first_lane",
    f8="""read_s_per_byte write_s_per_byte random_s_per_byte transfer_bytes latency_s
    least_loaded_s queue_spread_s coalescing_spread_s jitter_s""",
)
#: All but `free_s` leave out the warm-up. `peak_busy_s` is the most in one window.
LANE = record(f8="free_s busy_s bytes pieces wait_s window_end_s window_busy_s peak_busy_s")
_STATE = record(i8="draws is_counting")


@struct(inlined=False)
class Links(NamedTuple):
    links: Array
    lanes: Array
    #: Per tier, and then for transfers between prefill and decode: its links and then -1.
    routes: Array
    #: One record.
    state: Array
    window_s: float

    @classmethod
    def of(cls, params: FleetParams, window_s: float) -> Self:
        links, lane_count = np.zeros(len(params.links), LINK), 0
        for row, link in zip(links, params.links, strict=True):
            row["read_s_per_byte"], row["write_s_per_byte"] = 1 / link.read_bytes_per_s, 1 / link.write_bytes_per_s
            row["random_s_per_byte"] = 1 / link.random_bytes_per_s
            row["transfer_bytes"], row["latency_s"] = link.transfer_bytes, link.latency_s
            row["least_loaded_s"] = sum(low for low, _ in link.loaded_ranges_s)
            spreads_s = (high - low for low, high in link.loaded_ranges_s)
            row["queue_spread_s"], row["coalescing_spread_s"], row["jitter_s"] = spreads_s
            row["sharing_ranks"], row["first_lane"] = link.sharing_ranks, lane_count
            lane_count += 2 * -(-params.ranks // link.sharing_ranks)
        listed = [*(tier.route for tier in params.tiers), params.transfer_route]
        routes = np.full((len(listed), 1 + max(map(len, listed))), -1, np.int64)
        for row, route in zip(routes, listed, strict=True):
            row[: len(route)] = route
        return cls(links, np.zeros(lane_count, LANE), routes, np.array([(params.seed << 40, 0)], _STATE), window_s)

    def lanes_of(self, link: int, direction: int) -> Array:
        ends = [*self.links["first_lane"][1:], len(self.lanes)]
        return self.lanes[self.links[link]["first_lane"] + direction : ends[link] : 2]

    def backlog_s(self, tier: int, rank: int, direction: int, now_s: float) -> float:
        """How long a transfer would wait for the busiest link on the way."""
        free_s, hop = now_s, 0
        while self.routes[tier, hop] >= 0:
            free_s = max(free_s, self.lanes[self._lane(self.routes[tier, hop], rank, direction)]["free_s"])
            hop += 1
        return free_s - now_s

    def quote_s(self, tier: int, rank: int, pieces: int, piece_bytes: float, now_s: float) -> float:
        """How long a read would take, were it sent now."""
        done_s, hop = now_s, 0
        while self.routes[tier, hop] >= 0:
            number = self.routes[tier, hop]
            start_s = max(now_s, self.lanes[self._lane(number, rank, READ)]["free_s"])
            done_s = max(done_s, start_s + pieces * self._piece_s(number, READ, piece_bytes, False))
            hop += 1
        return float(done_s - now_s + self.links[self.routes[tier, 0]]["latency_s"])

    def send(
        self, tier: int, rank: int, direction: int, pieces: int, piece_bytes: float, follows: bool, now_s: float
    ) -> float:
        """Queue a transfer on every link of a tier's route, which it crosses all at once. Returns when it is done."""
        first_link, done_s, hop = self.links[self.routes[tier, 0]], now_s, 0
        latency_s = first_link["latency_s"]
        if self.lanes[self._lane(self.routes[tier, 0], rank, direction)]["free_s"] > now_s:
            latency_s += first_link["least_loaded_s"]
            for spread_s in (first_link["queue_spread_s"], first_link["coalescing_spread_s"], first_link["jitter_s"]):
                self.state[0]["draws"] += 1
                latency_s += spread_s * (mix(self.state[0]["draws"]) / 2.0**64)
        while self.routes[tier, hop] >= 0:
            number = self.routes[tier, hop]
            lane = self.lanes[self._lane(number, rank, direction)]
            start_s, busy_s = (
                max(now_s, lane["free_s"]),
                pieces * self._piece_s(number, direction, piece_bytes, follows),
            )
            lane["free_s"] = start_s + busy_s
            done_s = max(done_s, lane["free_s"])
            if self.state[0]["is_counting"]:
                lane["busy_s"] += busy_s
                lane["bytes"] += pieces * piece_bytes
                lane["pieces"] += pieces
                lane["wait_s"] += start_s - now_s
                self._note_peak(self._lane(number, rank, direction), start_s, start_s + busy_s)
            hop += 1
        return float(done_s + latency_s)

    def _lane(self, number: int, rank: int, direction: int) -> int:
        link = self.links[number]
        return int(link["first_lane"] + rank // link["sharing_ranks"] * 2 + direction)

    def _piece_s(self, number: int, direction: int, piece_bytes: float, follows: bool) -> float:
        link = self.links[number]
        whole_bytes = np.ceil(piece_bytes / link["transfer_bytes"]) * link["transfer_bytes"]
        random_bytes = 0.0 if follows or direction == WRITE else min(whole_bytes, link["transfer_bytes"])
        in_sequence_s = (whole_bytes - random_bytes) * (
            link["write_s_per_byte"] if direction == WRITE else link["read_s_per_byte"]
        )
        return float(in_sequence_s + random_bytes * link["random_s_per_byte"])

    def _note_peak(self, number: int, start_s: float, end_s: float) -> None:
        lane = self.lanes[number]
        if start_s >= lane["window_end_s"]:
            lane["window_end_s"] = (start_s // self.window_s + 1) * self.window_s
            lane["window_busy_s"] = 0.0
        lane["window_busy_s"] += min(end_s, lane["window_end_s"]) - start_s
        over_s = end_s - lane["window_end_s"]
        lane["peak_busy_s"] = max(lane["peak_busy_s"], lane["window_busy_s"], min(over_s, self.window_s))
        if over_s > 0:
            lane["window_end_s"] += (over_s // self.window_s + 1) * self.window_s
            lane["window_busy_s"] = over_s % self.window_s

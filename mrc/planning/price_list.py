"""What a fleet's hardware costs by the second, without laying it out."""

from collections.abc import Callable, Sequence
from functools import cache

from mrc.fleet.tiering import nodes_sharing
from mrc.planning.serving import Serving
from mrc.planning.space import Candidate, is_in_bytes, size_bytes
from mrc.planning.trials import Replayer
from mrc.pricing.bill import PROVISIONED, Bill, NodeTime, TierUsage
from mrc.pricing.node import Node

#: How many times as dear GPUs and storage are taken to be.
Factors = tuple[float, float]


class PriceList:
    def __init__(self, replayer: Replayer) -> None:
        self._replayer, self._base = replayer, replayer.setup.system
        self._node: Callable[[Serving], Node] = cache(lambda serving: serving.node(self._base, replayer.setup.catalog))
        self._gpu_usd_per_s, self._rents = cache(self._gpu_price), cache(self._tier_rents)

    def least_usd_per_s(self, fleet: Candidate, factors: Factors = (1, 1)) -> float:
        """The GPUs and the rent, which wear, fees and tiers of a size that is not in bytes can only raise."""
        node_gpus, front_nodes = self._node(fleet.serving).gpu_count, fleet.prefill_nodes or fleet.nodes
        gpus = fleet.nodes * node_gpus + fleet.prefill_nodes * (self._base.prefill_gpus or node_gpus)
        rents = self._rents(fleet._replace(nodes=1, prefill_nodes=0, router=None))
        rent = sum(usd * -(-front_nodes // nodes_sharing(self._base, scope, front_nodes)) for scope, usd in rents)
        return gpus * self._gpu_usd_per_s(fleet.serving) * factors[0] + rent * factors[1]

    def _gpu_price(self, serving: Serving) -> float:
        node = self._node(serving)
        bill = Bill(node, NodeTime(provisioned_s=1.0), rule=PROVISIONED, ownership=self._base.ownership)
        return bill.usd_at() / node.gpu_count

    def _tier_rents(self, fleet: Candidate) -> Sequence[tuple[str, float]]:
        """The scope of each tier, and the rent of one instance."""
        node, rents = self._node(fleet.serving), []
        for tier in self._replayer.with_tiers(fleet.tier_flags()).tiers:
            if not (tier.hardware.is_in_gpu or tier.backing) and is_in_bytes(tier.capacity):
                usage = TierUsage(node.attach(tier.hardware), size_bytes(str(tier.capacity)))
                rents.append((tier.hardware.scope, Bill(node, NodeTime(), [usage], duration_s=1.0).usd_at()))
        return rents

"""The rules by which an engine or a connector runs the tiers behind HBM."""

from msgspec import convert

from mrc.catalog.entry import Share, Strict, WholeOrZero
from mrc.catalog.lookup import built_in
from mrc.options.serving import Write


class OffloadRules(Strict, frozen=True, kw_only=True):
    """Its defaults are those of a tier that follows no engine."""

    source: str = ""
    write: Write | None = None
    stores_replies: bool = True
    #: A selective write counts the uses of so many of the latest tokens, or of those still in GPU memory.
    tracked_tokens: WholeOrZero = 0
    tracks_in_gpu: bool = False
    #: Fewer are computed again, and not fetched.
    least_host_tokens: WholeOrZero = 0
    least_storage_tokens: WholeOrZero = 0
    #: Once a tier is this full, it evicts that share of its blocks.
    evict_at: Share = 1.0
    evict_share: Share = 0.0
    #: Whether a node's attention ranks share its host memory.
    is_per_node: bool = False


def offload_rules(name: str | None) -> OffloadRules:
    return convert(built_in("offload").get(name or "", {}), OffloadRules)

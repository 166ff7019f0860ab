"""From a trace to a workload, with the model that a trace of experts or decode-time KV needs."""

from mrc.catalog import Catalog
from mrc.catalog.cache_groups import CacheGroup
from mrc.errors import MrcError
from mrc.ingest import ReadOptions
from mrc.options.reading import ReadingOptions
from mrc.options.serving import NodeOptions
from mrc.policies.workload import Workload
from mrc.pricing.node import Node
from mrc.pricing.step_time import StepTime
from mrc.replay.scoring import Rules
from mrc.replay.token_loop import TokenLoop, fit_loop
from mrc.trace import ObjectTrace, Trace
from mrc.trace.passes import is_token_loop
from mrc.warnings import ResultWarning


def read_options(options: ReadingOptions, catalog: Catalog, model: str | None) -> ReadOptions:
    """Expert routing is read with the layers and the expert size of the model that is named."""
    reading = options.part(ReadOptions)
    return reading.changed(routed_model=catalog.model(model)) if model else reading


def prepare_workload(
    trace: Trace, rules: Rules, catalog: Catalog, options: NodeOptions, cache_groups: tuple[CacheGroup, ...] = ()
) -> tuple[Workload, list[ResultWarning], TokenLoop | None]:
    """Checkpoints are sized by `cache_groups`, by default as the GPUs hold them."""
    node = Node.choose(catalog, options)
    if isinstance(trace, ObjectTrace) and is_token_loop(trace):
        loop = fit_loop(trace, catalog, options, rules)
        workload, warnings = rules.prepare(loop.trace, step_times=loop.step_compute_s)
        return workload, [*warnings, *loop.warnings], loop
    if rules.stream_dense or rules.context_tokens:
        raise MrcError(f"--stream-dense and --context-tokens are for expert routing, and {trace.origin} is not that.")
    timing = StepTime.modelled(node)
    groups = cache_groups or node.model.cache_groups_on(node.rank_gpus)
    return *rules.prepare(trace, timing.cost_per_depth, cache_groups=groups, engine=node.engine), None


def require_sizes(loop: TokenLoop | None, workload: Workload, *, has_counts: bool) -> None:
    """Experts without a size can be studied only in caches that are given as counts or shares."""
    if loop and loop.holds_weights and not workload.trace.has("size_bytes") and not has_counts:
        raise MrcError(
            f"{workload.trace.origin}: the expert size is missing. Give --model (from `mrc list models`, or a "
            "config.json) or --object-size, or give cache sizes as counts of experts."
        )

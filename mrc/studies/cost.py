"""`mrc cost`: what a model needs and what a token costs, without a trace."""

import numpy as np

from mrc.catalog import Catalog
from mrc.cost.elastic import GpuWork
from mrc.cost.node import Node
from mrc.cost.tiers import Traffic, fees_usd, read_time_s, rent_usd
from mrc.files import PathLike
from mrc.studies.result import Result, ratio
from mrc.units import require_positive


def cost(
    *,
    model: PathLike | None = None,
    gpu: str | None = None,
    gpus: int | None = None,
    kv_dtype: str | None = None,
    weight_bits: float | None = None,
    gpu_price: float | None = None,
    catalog: PathLike | None = None,
    context: int = 8192,
) -> Result:
    """The options are those of the command. `context` is the prompt length, in tokens, that is priced."""
    require_positive(context, "--context")
    entries = Catalog(catalog)
    node = Node.choose(entries, model, gpu, gpus, kv_dtype, weight_bits, gpu_price)
    geometry = node.model
    work = GpuWork.of_requests(node, np.array([context], np.float64), np.ones(1), None)
    prefill_s = work.prefill_s(np.zeros(1))
    tiers = []
    for tier in map(node.attach, entries.tiers.values()):
        prompt = Traffic(read_bytes=context * node.kv_bytes_per_token(tier), reads=1, fetches=1)
        fetch_s, usd_per_s = read_time_s(tier, prompt), rent_usd(tier, prompt.read_bytes, 1)
        saved_usd = (prefill_s - fetch_s) * node.usd_per_s - fees_usd(tier, prompt)
        price = {"usd_per_gb_month": tier.usd_per_gb_month, "usd_per_mtok_hour": usd_per_s * 3600 * 1e6 / context}
        tiers.append(
            {"name": tier.name, "fetch_s": fetch_s, **price, "break_even_s": ratio(max(0, saved_usd), usd_per_s)}
        )
    return Result(
        {
            "model": geometry.name,
            "kv_bytes_per_token": geometry.kv_bytes_per_token,
            "kv_copies": geometry.kv_copies(node.gpu_count),
            "resident_kv_bytes_per_token": node.resident_kv_bytes_per_token,
            "kv_bytes_per_token_all_layers": geometry.kv_bytes_per_token_all_layers,
            "fixed_bytes_per_sequence": geometry.fixed_bytes_per_sequence,
            "parameters": geometry.parameters,
            "active_parameters": geometry.active_parameters,
            "weight_bytes": geometry.weight_bytes,
            "expert_bytes": geometry.expert_bytes or None,
            "hbm_kv_tokens": max(0, node.free_memory_bytes) // node.resident_kv_bytes_per_token,
            "context_tokens": context,
            "prefill_s": prefill_s,
            "prefill_usd_per_mtok": prefill_s * node.usd_per_s * 1e6 / context,
            "decode_usd_per_mtok": work.decode_s * node.usd_per_s * 1e6,
            "effective_latency_ns": None,
            "tiers": tiers,
            "assumptions": node.describe() | {"model_is_default": model is None, "decode_batch": work.decode_batch},
            "warnings": node.warnings(),
        }
    )

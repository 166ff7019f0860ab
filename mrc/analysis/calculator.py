"""`mrc cost`: what a model needs and what a token costs, without a trace."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mrc.catalog import Catalog, Tier
from mrc.catalog.systems import load_system
from mrc.errors import MrcError, unknown_name
from mrc.options.commands import CostOptions
from mrc.options.serving import FleetOptions
from mrc.pricing.bill import Bill, LinkUsage, NodeTime, TierUsage
from mrc.pricing.latency import effective_latency
from mrc.pricing.node import Node
from mrc.pricing.step_time import GpuWork
from mrc.pricing.tiers import Traffic, read_time_s
from mrc.results import Result, Row, Table, ratio
from mrc.units import split_quantity
from mrc.warnings import ResultWarning


class CostResult(Result):
    model: str
    kv_bytes_per_token: int
    kv_copies: float
    resident_kv_bytes_per_token: int
    kv_bytes_per_token_all_layers: int
    fixed_bytes_per_sequence: int
    parameters: int
    active_parameters: int
    weight_bytes: int
    weight_parts: dict[str, int]
    expert_bytes: int | None
    hbm_kv_tokens: int
    #: How the estimate of it comes about, also where --kv-tokens takes its place.
    room: Row
    context_tokens: int
    prefill_s: float
    prefill_usd_per_mtok: float | None
    decode_usd_per_mtok: float | None
    effective_latency_ns: float | None
    loaded_latency_ns: dict[str, float] | None
    latency_parts: Table[Row]
    calibration: Table[Row]
    tiers: Table[Row]
    assumptions: Row
    warnings: list[ResultWarning]


def calculate(options: CostOptions) -> CostResult:
    catalog, context = Catalog(options.catalog), options.context
    system = load_system(options.part(FleetOptions), catalog)
    node = Node.choose(catalog, system)
    fits: list[Row] = []
    warnings: list[ResultWarning] = []
    if (timings := options.calibrate) is not None:
        from mrc.pricing import measurements

        rows, warnings = measurements.read_measurements(
            timings, catalog, node, only_model=bool(options.model), only_gpu=bool(options.gpu)
        )
        fitted, fits = measurements.calibrate(rows, Path(timings).name)
        node = replace(node, gpu=next((fit for fit in fitted if fit.name == node.gpu.name), node.gpu))
        if options.output is not None:
            settings = filter(None, (options.catalog, options.system, options.model))
            measurements.write_catalog(fitted, options.output, [timings, *settings])
    stack = {tier.name: tier.hardware for tier in system.tiers} if options.system else catalog.tiers
    model = node.model
    work = GpuWork.of_requests(node, np.array([context]), np.ones(1))
    prefill = Bill(node, NodeTime(prefill_s=work.prefill_s(0)), input_tokens=context)
    return CostResult(
        model=model.name,
        kv_bytes_per_token=model.kv_bytes_per_token,
        kv_copies=model.kv_copies(node.rank_gpus),
        resident_kv_bytes_per_token=node.resident_kv_bytes_per_token,
        kv_bytes_per_token_all_layers=model.kv_bytes_per_token_all_layers,
        fixed_bytes_per_sequence=model.fixed_bytes_per_sequence,
        parameters=model.parameters,
        active_parameters=model.active_parameters,
        weight_bytes=model.weight_bytes,
        weight_parts=model.weight_parts,
        expert_bytes=model.expert_bytes or None,
        hbm_kv_tokens=node.hbm_kv_tokens,
        room=node.room._asdict(),
        context_tokens=context,
        prefill_s=prefill.time.prefill_s,
        prefill_usd_per_mtok=prefill.usd_per_mtok,
        decode_usd_per_mtok=Bill(node, NodeTime(decode_s=work.decode_s), output_tokens=1).usd_per_mtok,
        **_latency(stack, options.hits),
        calibration=fits,
        tiers=[_keeping(prefill, node.attach(tier)) for tier in stack.values()],
        assumptions=node.describe() | {"model_is_default": system.model is None, "decode_batch": work.decode_batch},
        warnings=warnings + node.warnings(),
    )


def _keeping(prefill: Bill, tier: Tier) -> Row:
    """A prompt kept in `tier` and fetched once, against computing it again."""
    node, tokens = prefill.node, prefill.input_tokens
    prompt = Traffic(read_bytes=tokens * node.kv_bytes_per_token(tier), reads=1, fetches=1)
    fetch = Bill(node, NodeTime(waiting_s=read_time_s(tier, prompt)), links=[LinkUsage(tier, prompt)])
    hour = Bill(node, NodeTime(), [TierUsage(tier, prompt.read_bytes)], duration_s=3600)
    return {
        "name": tier.name,
        "fetch_s": fetch.time.waiting_s,
        "usd_per_gb_month": tier.usd_per_gb_month,
        "usd_per_mtok_hour": hour.per_mtok(tokens),
        "break_even_s": ratio(max(0, prefill.usd_at() - fetch.usd_at()), hour.usd_at() / 3600),
    }


def _latency(tiers: dict[str, Tier], hits: tuple[str, ...]) -> dict[str, Any]:
    """`hits` gives each tier's share in percent."""
    if not hits:
        return {"effective_latency_ns": None, "loaded_latency_ns": None, "latency_parts": []}
    percents: dict[str, Any] = {}
    for tier, _, text in (item.partition("=") for item in hits):
        name, (amount, unit) = tier.strip().lower(), split_quantity(text) or (None, "")
        if name not in tiers:
            raise unknown_name("tier in --hits:", name, tiers)
        if amount is None or unit not in ("", "%") or name in percents:
            raise MrcError(f"--hits needs one percentage for {name}, as in hbm=97,cxl=2.7,nvme=0.3.")
        percents[name] = amount
    if abs(sum(percents.values()) - 100) > 1e-6:
        raise MrcError(f"the shares in --hits must sum to 100, and sum to {float(sum(percents.values())):g}.")
    names = [name for name in tiers if name in percents]
    return effective_latency([tiers[name] for name in names], [float(percents[name] / 100) for name in names])

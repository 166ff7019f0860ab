"""The provisioned bill as providers quote it: a price for each kind of token, and what each tenant or class owes."""

from dataclasses import replace
from typing import Literal

import numpy as np

from mrc.fleet.costs import Ledger
from mrc.fleet.rows import BillRow, Prices, Tokens
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.work import prefill_node_s
from mrc.jit.arrays import Array
from mrc.pricing.bill import Bill, LinkUsage, NodeTime, TierUsage, per_month
from mrc.pricing.tiers import Traffic
from mrc.results import ratio

#: Arrays here have an item for cached input, input and output, in that order.
_CACHED, _OUTPUT = np.array([1.0, 0, 0]), np.array([0, 0, 1.0])


def token_counts(run: SimulationRun) -> Tokens:
    """Of the scored requests that were served. Input is what was not cached."""
    cached, computed, output = _tokens(run).sum(axis=1).tolist()
    return Tokens(cached_input=cached, input=computed, output=output)


def prices_of(run: SimulationRun, bill: Bill | None = None) -> Prices:
    """In dollars per million tokens. Pass the run's `bill` if it is at hand.

    A kind that has no tokens costs 0. All are None if the bill is unknown or no token was served.
    """
    bill, tokens = bill or Ledger(run).bill, _tokens(run).sum(axis=1)
    if bill.usd is None or not tokens.any():
        return Prices(cached_input=None, input=None, output=None)
    usd = _usd_by_kind(run, bill, tokens) if run.layout.work else bill.usd * tokens / tokens.sum()
    cached, computed, output = (usd * 1e6 / np.maximum(tokens, 1)).tolist()
    return Prices(cached_input=cached, input=computed, output=output)


def split_bill(run: SimulationRun, column: Literal["tenant", "class"], bill: Bill | None = None) -> list[BillRow]:
    """Each name's tokens at the fleet's prices, dearest first. None names the unlabelled. Objects give no rows."""
    if run.outcome.prompts is None:
        return []
    bill, (codes, names) = bill or Ledger(run).bill, run.workload.trace.labels(column)
    codes, prices = codes[run.scored], prices_of(run, bill)
    requests = np.bincount(codes, minlength=len(names))
    tokens = np.array([np.bincount(codes, kind, len(names)) for kind in _tokens(run)], np.int64)
    owed_usd = np.array(list(prices.values()), float) @ tokens / 1e6
    rows = []
    for code in np.lexsort((-tokens.sum(axis=0), -np.nan_to_num(owed_usd))):
        cached, computed, output = tokens[:, code].tolist()
        usd = None if prices["input"] is None else float(owed_usd[code])
        rows.append(
            BillRow(
                name=names[code],
                requests=int(requests[code]),
                cached_input_tokens=cached,
                input_tokens=computed,
                output_tokens=output,
                usd=usd,
                usd_per_month=per_month(usd, bill.duration_s),
                share=ratio(usd, bill.usd),
            )
        )
    return [row for row in rows if row["requests"]]


def _tokens(run: SimulationRun) -> Array:
    """By kind and scored request."""
    inputs, cached, outputs = run.served
    return np.array([cached, inputs - cached, outputs], np.int64)


def _usd_by_kind(run: SimulationRun, bill: Bill, tokens: Array) -> Array:
    layout, work_s = run.layout, _work_s(run)
    gpus = replace(bill, tiers=(), links=()).usd_at()
    fabric = _usd_without_gpus(bill, [], list(bill.links[len(layout.links) :]))
    weights = _weights_usd(run, bill)
    caches = _usd_without_gpus(bill, list(bill.tiers), list(bill.links[: len(layout.links)])) - weights
    # Each cost, and what it is shared by.
    costs = [(max(caches, 0.0), _CACHED), (weights, work_s)]
    if layout.prefill:
        decoding = gpus * run.mean_nodes(layout.decode) / run.paid_nodes
        costs += [(decoding, _OUTPUT), (gpus - decoding + fabric, work_s * (1 - _OUTPUT))]
    else:
        costs += [(gpus, work_s)]
    usd = np.zeros(len(tokens))
    for cost_usd, wanted in costs:
        shares = next(shares for shares in (wanted * (tokens > 0), work_s * (tokens > 0), tokens) if shares.any())
        usd += cost_usd * shares / shares.sum()
    return usd


def _work_s(run: SimulationRun) -> Array:
    """Input takes what it would as a prompt by itself. What its attention to the prefix adds is cached input's."""
    (inputs, cached, _), work = run.served, run.work_time
    alone_s = prefill_node_s(run.layout, np.zeros_like(cached), inputs - cached)
    return np.array([max(work.prefill_s - alone_s, 0.0), alone_s, work.decode_s + work.wasted_speculation_s])


def _weights_usd(run: SimulationRun, bill: Bill) -> float:
    """Keeping and reading the weights that do not fit in HBM, which is no cost of caching."""
    if (spill := run.layout.spill) is None:
        return 0.0
    tier, streamed = run.layout.tiers[spill.tier], Traffic(run.streamed_weight_bytes)
    links = [LinkUsage(run.layout.links[link], streamed) for link in tier.params.route]
    return _usd_without_gpus(bill, [TierUsage(tier.hardware, spill.stored_bytes * tier.instances)], links)


def _usd_without_gpus(bill: Bill, tiers: list[TierUsage], links: list[LinkUsage]) -> float:
    return replace(bill, time=NodeTime(), tiers=tiers, links=links).usd_at()

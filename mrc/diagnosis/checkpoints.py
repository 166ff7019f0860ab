"""Tokens whose KV was cached and whose windows or state were not, and the interval of checkpoints that pays best."""

from mrc.diagnosis.ablation import Ablation, Gain, began_s
from mrc.diagnosis.result import Evidence, Interval
from mrc.errors import MrcError
from mrc.fleet.loop.build import steps_by_node
from mrc.fleet.loop.params import CHECKPOINT
from mrc.fleet.simulation import SimulationRun
from mrc.policies.engines.vllm_hybrid.layout import plan_layout
from mrc.policies.spec import PolicySpec
from mrc.policies.workload import PrefixWorkload
from mrc.replay.runner import Cell

#: Below this share of all tokens no interval is looked for, and from it on a gain is worth reporting.
_NOTICED_SHARE = 0.01
_LONGEST_INTERVAL_TOKENS = 32768
_UNBOUNDED_BLOCKS = 2**40
_GENERAL_REMEDY = "Keep checkpoints at an interval too, if the engine can and the cache has room to spare."


def find_missing_checkpoints(ablation: Ablation) -> None:
    """They are counted in the system as given, where each missed token has one cause."""
    run, workload = ablation.first.run, ablation.first.simulator.workload
    if not isinstance(workload, PrefixWorkload) or not workload.checkpoints:
        return
    missing = run.request_tokens[:, -1, CHECKPOINT]
    lost = int(missing.sum())
    # Only vLLM has a setting for the interval.
    is_searched = lost >= max(1, _NOTICED_SHARE * run.total) and run.layout.node.engine == "vllm"
    tried = _try_intervals(run) if is_searched else []
    best = max(tried, key=lambda row: row["hit_ratio"], default=None)
    pays = best is not None and best["hit_ratio"] - tried[0]["hit_ratio"] >= _NOTICED_SHARE
    remedy = _remedy(tried[0], best) if best else _GENERAL_REMEDY
    message = (
        "Their KV was cached, but no checkpoint of the windows or state was kept where the shared prefix ends. A "
        "branch point gets one only at its second visit."
    )
    evidence = Evidence(interval_tokens=best["interval_tokens"] if best else None, intervals=tried)
    gained = round((best["hit_ratio"] - tried[0]["hit_ratio"]) * run.total) if best else lost
    saved_s = ablation.first.prefill_saved_s(run.cached_tokens, run.cached_tokens + missing) * gained / max(lost, 1)
    gain = Gain(gained, saved_s, began_s(workload, run.cached_tokens, run.cached_tokens + missing), max(lost, gained))
    evidence["is_upper_bound"] = best is None
    ablation.note("checkpoints", gain, (message, remedy), pays, **evidence)


def _try_intervals(run: SimulationRun) -> list[Interval]:
    """By vLLM's own rules, with each rank's requests in one pool of all its bytes. Empty if that cannot run."""
    layout, workload, ranks = run.layout, run.layout.workload, run.layout.params.ranks
    by_node = steps_by_node(run.outcome.ranks, ranks)
    assert isinstance(workload, PrefixWorkload)
    capacity = _UNBOUNDED_BLOCKS if layout.has_backing_store else layout.total_capacity // ranks
    tried: list[Interval] = []
    try:
        for interval_tokens, chunk_tokens in _settings(workload, layout.params.scheduling.chunk_tokens):
            policy = PolicySpec.parse(f"vllm:retention_tokens={interval_tokens}:chunk_tokens={chunk_tokens}")
            hits = layout.runner.replay_pool(policy.make_pool(workload), Cell(policy, capacity), by_node).hits
            hit_ratio = int(hits[run.scored].sum()) / run.total
            tried.append(Interval(interval_tokens=interval_tokens, chunk_tokens=chunk_tokens, hit_ratio=hit_ratio))
    except MrcError:
        # The pool is too small for the largest request, or the engine cannot lay out this model.
        return []
    return tried


def _settings(workload: PrefixWorkload, chunk_tokens: int) -> list[tuple[int, int]]:
    """Pairs of an interval and a chunk, the default first. A tie goes to the earlier, which writes or changes less."""
    unit_tokens = plan_layout(workload.cache_groups, workload.engine_asked_tokens).unit_tokens
    # A state has no window. Intervals under a window all keep the same.
    shortest = min(group.window_tokens for group in workload.cache_groups if group.kind != "full")
    longest = min(_LONGEST_INTERVAL_TOKENS, int(workload.steps.input_tokens.max()))
    doublings = [unit_tokens << power for power in reversed(range((longest // unit_tokens).bit_length()))]
    intervals = [tokens for tokens in doublings if 2 * tokens > shortest] or doublings[:1]
    # States exist only at the last two blocks of a chunk.
    short_chunks = [(tokens, max(tokens, 2 * unit_tokens)) for tokens in intervals if shortest == 0]
    given_chunks = [(tokens, chunk_tokens) for tokens in (0, *intervals)]
    return given_chunks + [pair for pair in short_chunks if pair[1] < chunk_tokens]


def _remedy(default: Interval, best: Interval) -> str:
    flags = "--prefix-cache-retention-interval"
    if best["chunk_tokens"] != default["chunk_tokens"]:
        flags += f", with --max-num-batched-tokens {best['chunk_tokens']}"
    return (
        f"Keep one every {best['interval_tokens']:,} tokens (vLLM's {flags}). By vLLM's rules, the same bytes then hit "
        f"{best['hit_ratio']:.1%}, not {default['hit_ratio']:.1%}."
    )

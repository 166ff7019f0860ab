"""What must be known to trust a replay's latencies and cost."""

from collections.abc import Iterator

import numpy as np

from mrc.fleet.latency import conversation_spans_s
from mrc.fleet.layout import Layout
from mrc.fleet.simulation import SimulationRun
from mrc.policies.workload import PrefixWorkload
from mrc.pricing import accuracy
from mrc.results import Row
from mrc.units import format_duration
from mrc.warnings import ResultWarning

#: The batch is still filling for most of a trace whose requests each run for this share of it.
_UNSTEADY_SHARE = 0.5
#: Of the time over which a closed loop sends, new conversations must come for so much.
_LEAST_OPEN_SHARE = 0.8
#: Of the clients, so many must be running on average. Of the scored requests, so many more may be of the warm-up.
_LEAST_ACTIVE_SHARE, _MOST_OVERLAP_SHARE = 0.75, 0.1


def expected_error(layout: Layout) -> Row:
    """How far off the times were on the measured fleets that are most like this one."""
    workload = layout.workload
    if not isinstance(workload, PrefixWorkload):
        unknown = dict.fromkeys(accuracy.expected_error(layout.node))
        summary = "Nothing like this fleet was measured: none replayed a trace of objects."
        return unknown | {"is_measured": False, "not_measured": ["a trace of objects"], "summary": summary}
    typical_tokens = float(np.median(workload.steps.input_tokens[workload.scored_steps]))
    uses = {"speculation": layout.system.scheduler.draft_tokens, "weights outside HBM": layout.spill}
    return accuracy.expected_error(
        layout.node,
        is_disaggregated=bool(layout.prefill),
        prompt_tokens=typical_tokens,
        unmeasured=[feature for feature, is_used in uses.items() if is_used],
    )


def service_warnings(run: SimulationRun) -> list[ResultWarning]:
    return [ResultWarning(code, text) for code, text in _concerns(run)]


def _concerns(run: SimulationRun) -> Iterator[tuple[str, str]]:
    times, count = run.times, len(run.is_served)
    if run.is_overloaded:
        waits = "" if times is None else f" The longest wait is {format_duration(times.wait_s.max())}."
        text = (
            "The system is overloaded: work comes faster than it is done, so queues or batches grow for as long as the "
            f"trace lasts. It is billed until the backlog is gone.{waits}"
        )
        yield "overloaded", text
    elif times is not None and not times.is_open.all() and run.is_served.any():
        sent = times.where(~run.is_refused)
        if sent.has_standing_queue:
            text = (
                f"The fleet is saturated: in a quarter of the trace, most requests queue for over "
                f"{format_duration(sent.standing_wait_s)}. The queue stops growing only because clients wait for their "
                "replies, so the throughput is the fleet's limit and not their demand."
            )
            yield "saturated", text
    if reason := _why_unsteady(run):
        yield "no-steady-state", f"The trace is too short to reach a steady state: {reason}"
    if failed := run.failed_requests:
        yield "timed-out", f"{failed:,} requests timed out for good. Percentiles count each until it was given up."
    if refused := int(run.is_refused.sum()):
        text = (
            f"{refused:,} of {count:,} requests were refused, as prompt and reply pass --max-context "
            f"{run.params.scheduling.max_context:,}. They count in no latency, throughput or cost per token, and their "
            "prompts count as not hit."
        )
        yield "refused", text
    if preempted := np.count_nonzero(run.preemptions):
        text = (
            f"{preempted:,} of {count:,} requests were preempted when the KV ran out, and computed again what was no "
            "longer cached. More nodes or a lower --max-batch would spare them."
        )
        yield "preempted", text
    if times is not None and not times.is_open.all():
        overlap = np.count_nonzero(run.outcome.arrivals_s[: run.workload.first_scored] > times.arrival_s.min())
        if overlap > _MOST_OVERLAP_SHARE * count:
            text = (
                f"{overlap:,} requests of the warm-up were sent after the first scored one. Their time is paid for and "
                "their tokens are not counted, so throughput is too low and the cost too high. Leave out --warmup."
            )
            yield "warmup-overlaps", text


def _why_unsteady(run: SimulationRun) -> str | None:
    if run.times is None or run.outcome.prompts is None or not run.is_served.any():
        return None
    if clients := run.params.scheduling.clients:
        assert run.outcome.requests is not None
        active = conversation_spans_s(run)[0].sum() / run.outcome.requests["finished_s"].max()
        text = f"of its {clients:,} clients, only {active:,.1f} are running on average. Give more conversations."
        return text if active < _LEAST_ACTIVE_SHARE * clients else None
    times = run.times.where(~run.is_refused)
    span_s = float(np.ptp(times.arrival_s))
    if times.running_s > _UNSTEADY_SHARE * span_s:
        return (
            f"its requests are sent within {format_duration(span_s)}, and each runs for "
            f"{format_duration(times.running_s)}. Longer traffic would have larger batches, and less of its bill would "
            "go to finishing the last replies."
        )
    # A queue that draws conversations out has a warning of its own.
    if times.open_span_s < _LEAST_OPEN_SHARE * span_s and not times.has_standing_queue:
        return (
            f"its conversations all start within {format_duration(times.open_span_s)} and go on for "
            f"{format_duration(span_s)}. The load dwindles as they end while the whole fleet is paid for, so "
            "throughput is too low and the cost per token too high. --clients N holds the load steady, and "
            "--arrivals logged keeps to the log's own span."
        )
    return None

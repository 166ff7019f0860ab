"""Faults in the prompts themselves, each with the trace as it would be without it."""

from typing import NamedTuple

from mrc.diagnosis.breaks import find_break
from mrc.diagnosis.result import Evidence
from mrc.diagnosis.text import Log
from mrc.policies.workload import PrefixWorkload
from mrc.trace import Trace
from mrc.units import format_duration

VOLATILE, ROLLOUT = "volatile-prefix", "rollout"
_MOVE = "Drop that field, or put it at the end of each new message and resend earlier messages as they were."


class Fault(NamedTuple):
    kind: str
    #: The message and the remedy.
    advice: tuple[str, str]
    mended: Trace
    evidence: Evidence


def volatile_text(log: Log) -> Fault | None:
    if not (fixed := log.with_spans_fixed()):
        return None
    trace, evidence = fixed
    message = (
        f"A field of about {evidence['span_tokens']:,} token{'s' * (evidence['span_tokens'] > 1)} at depth "
        f"{evidence['depth_tokens']:,} takes "
        f"{evidence['fan_out']:,} values in {evidence['requests']:,} prompts that agree before and after it, so "
        "nothing behind it is shared."
    )
    remedy = _MOVE
    return Fault(VOLATILE, (message, remedy), trace, evidence)


def broken_prefix(workload: PrefixWorkload, kind: str) -> Fault | None:
    """From paths alone. `kind` is VOLATILE or ROLLOUT."""
    if not (found := find_break(workload, volatile=kind == VOLATILE)):
        return None
    depth, requests, fan_out, first_row, mended = found
    at_s = None if workload.time_us is None else int(workload.time_us[first_row]) / 1e6
    if kind == VOLATILE:
        advice = (
            f"Prompts that should share a prefix part at depth {depth:,}: {requests:,} requests go on in "
            f"{fan_out:,} different ways. A timestamp, nonce or private field stands there.",
            f"{_MOVE} A log with text shows the field.",
        )
    else:
        advice = (
            f"The prompt or model changed at depth {depth:,}{f', {format_duration(at_s)} in' if at_s else ''}, "
            f"and {requests:,} requests had to compute their context again.",
            "Let running conversations finish on the old version.",
        )
    return Fault(kind, advice, mended, Evidence(depth_tokens=depth, fan_out=fan_out, requests=requests, at_s=at_s))

"""What streaming and sampling are given, and what they must offer."""

from typing import NamedTuple, Protocol

from mrc.analysis.costs import Hardware
from mrc.analysis.large.timeline import Timeline
from mrc.analysis.result import Findings
from mrc.options.analysis import AnalysisOptions
from mrc.policies.spec import PolicySpec
from mrc.replay.capacities import Capacity, Scale


class Job(NamedTuple):
    timeline: Timeline
    hardware: Hardware
    #: With the baselines.
    policies: list[PolicySpec]
    options: AnalysisOptions


class Method(Protocol):
    """It has read enough of the trace to know its working set."""

    @property
    def scale(self) -> Scale: ...

    def default_sizes(self) -> list[Capacity]: ...
    def measure(self, capacities: list[Capacity]) -> Findings: ...

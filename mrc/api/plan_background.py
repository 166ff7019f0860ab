"""What a plan's report shows beside the plan: its simulation, the trace's curves, and why the baseline misses."""

from typing import Any

from mrc.analysis.analyze import analyze
from mrc.analysis.explorer import explore
from mrc.analysis.simulation.result import describe_trial, hardware_of
from mrc.diagnosis.causes import find_causes
from mrc.fleet.simulation import SimulationRun
from mrc.planning.savings import Pick
from mrc.planning.search import Search


def describe_background(search: Search, best: Pick, baseline: Pick) -> dict[str, Any]:
    given, runner, layout = search.given, search.runner, search.layout(best.space, best.candidate)
    passed_on = ("model", "gpus", "kv_dtype", "weight_bits", "block_size", "partial_block", "warmup", "rate", "catalog")
    options = {name: getattr(layout.system, name, None) or given.options.get(name) for name in passed_on}
    curves = analyze(
        runner.workload.trace, gpu=layout.node.gpu.name, **{name: value for name, value in options.items() if value}
    )
    findings, _ = find_causes(given, search.layout(baseline.space, baseline.candidate).system, runner)
    return {
        "simulation": describe_trial(SimulationRun(runner, layout, timed=True), given.rules, tipping=True),
        "analysis": curves.to_dict(),
        "explorer": explore(runner, hardware_of(layout, given.catalog)),
        "findings": findings,
    }

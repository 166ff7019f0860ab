"""Which of a trace's options go to its reader, to cells of one cache, and to cells with a system."""

from typing import NamedTuple

from mrc.errors import MrcError
from mrc.ingest import ReadOptions
from mrc.options.analysis import AnalysisOptions
from mrc.options.commands import CellOptions
from mrc.options.generating import RecipeScaleOptions
from mrc.options.serving import ArrivalOptions, FleetOptions
from mrc.options.structs import Options


class FleetCellOptions(ArrivalOptions, FleetOptions):
    pass


class TraceOptions(NamedTuple):
    reading: ReadOptions
    single: AnalysisOptions
    fleet: FleetCellOptions


def sort_options(options: CellOptions, *, has_single: bool, has_fleet: bool) -> TraceOptions:
    """Refuses an option that no cell would heed."""
    single, fleet = options.part(AnalysisOptions), options.part(FleetCellOptions)
    # To `analyze`, a tier is where the cache lies. To `simulate`, each is NAME=SIZE.
    if has_single and len(options.tier) == 1 and "=" not in options.tier[0]:
        single = single.changed(tier=options.tier[0])
    else:
        fleet = fleet.changed(tier=options.tier or None)
    heeding: list[Options] = [*[single] * has_single, *[fleet] * has_fleet]
    heeded = {*RecipeScaleOptions.declared, *(name for group in heeding for name in group.given)}
    for name, entry in options.declared.items():
        if name not in heeded and entry.flag in options.changed_flags():
            need = "without" if has_fleet else "with"
            raise MrcError(f"the option {name} is only for cells {need} a system, and this shootout has none.")
    return TraceOptions(options.part(ReadOptions), single, fleet)

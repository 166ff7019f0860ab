"""Commands that start a simulated fleet, and what of it each engine lacks."""

from collections import Counter
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from mrc.fleet.layout import Layout
from mrc.planning import offered
from mrc.planning.engines import lmcache, mooncake, sglang, trtllm, vllm
from mrc.planning.engines.checkpoints import checkpoint_of
from mrc.planning.engines.lacks import lacking_anywhere
from mrc.planning.engines.replicas import Process, Replicas, replicas_of
from mrc.planning.engines.routing import Routing
from mrc.planning.result import EngineSettings
from mrc.units import format_bytes


class _Starter(NamedTuple):
    name: str
    engine: str
    commands: Callable[[Replicas, Process, Routing], list[str]]
    lacks: Callable[[Replicas, Routing], list[str]]


#: By connector.
_STARTERS = {
    "vllm": _Starter("vLLM", "vllm", vllm.commands, vllm.lacks),
    "sglang": _Starter("SGLang HiCache", "sglang", sglang.commands, sglang.lacks),
    "lmcache": _Starter("vLLM with LMCache", "vllm", lmcache.commands, lmcache.lacks),
    "trtllm": _Starter("TensorRT-LLM", "trtllm", trtllm.commands, trtllm.lacks),
}
_VARIABLES = {
    "SERVER_": "SERVER_n to the IP address of server n",
    "THIS_SERVER": "THIS_SERVER to that of the server at hand",
    "LEADER": "LEADER to that of the first server of its replica",
}


def settings_for(layout: Layout) -> list[EngineSettings]:
    """Each row starts the whole fleet, and the first is what was simulated. `Router` repeats that row's router."""
    engine, front = layout.node.engine, replicas_of(layout, layout.node.engine)[0]
    connectors = ["vllm", "sglang"] + ["lmcache"] * bool(front.tiers) + ["trtllm"] * (engine == "trtllm")
    rules = {config.rules for config in layout.system.tiers}

    def order(connector: str) -> tuple[bool, ...]:
        runs_tiers = bool(offered.connector_writes(connector, list(front.tiers)))
        return connector not in offered.CONNECTORS[engine], connector not in rules, not runs_tiers

    first = min(connectors, key=order)
    rows, routings = zip(*(_row(layout, name) for name in dict.fromkeys([first, *connectors])), strict=True)
    router = EngineSettings(
        engine="Router", commands=routings[0].after(), servers=["1"], lacks=routings[0].lacks, notes=[]
    )
    return [*rows, *[router] * bool(router["commands"])]


def _row(layout: Layout, connector: str) -> tuple[EngineSettings, Routing]:
    starter = _STARTERS[connector]
    sides = replicas_of(layout, starter.engine)
    routing, has_pool = Routing.of(layout, sides), "pool" in sides[0].tiers and connector != "trtllm"
    servers = {command: {1} for command in routing.before() + [mooncake.master(sides[0]) for _ in range(has_pool)]}
    lacks = list(routing.lacks)
    for side in sides:
        lacks += lacking_anywhere(side, connector) + starter.lacks(side, routing)
        for process in side.processes:
            for command in starter.commands(side, process, routing):
                servers.setdefault(command, set()).add(process.server)
    servers |= {command: {1} for command in routing.after()}
    notes = [f"It was simulated under {layout.node.engine}, whose speed differs."] * (not sides[0].is_simulated)
    if used := [text for name, text in _VARIABLES.items() if any(f"${{{name}" in command for command in servers)]:
        notes.append(f"Set {'; '.join(used)}.")
    notes += [note for side in sides if connector == "vllm" for note in vllm.plugin_notes(side)]
    notes += checkpoint_of(layout)[1] + _needs(sides[0], connector) + routing.notes()
    row = EngineSettings(
        engine=starter.name,
        commands=list(servers),
        servers=[_ranges(numbers) for numbers in servers.values()],
        lacks=list(dict.fromkeys(lacks)),
        notes=list(dict.fromkeys(notes)),
    )
    return row, routing


def _needs(side: Replicas, connector: str) -> list[str]:
    """Of the fullest server."""
    if not side.tiers:
        return []
    share = max(Counter(process.server for process in side.processes).values()) / side.parts
    sizes = {name: format_bytes(round(share * side.size_bytes(name))) for name in ("dram", *side.tiers)}
    places = {"dram": "/dev/shm" if connector == "vllm" else "host memory", "pool": "host memory for the pool"}
    needs = [f"{sizes[name]} of {places.get(name, 'SSD')}" for name in side.tiers]
    if "dram" not in side.tiers and (connector != "vllm" or "nvme" in side.tiers):
        needs.append(f"{sizes['dram']} of {places['dram']} for staging, which the plan does not price")
    return [f"A server needs up to {' and '.join(needs)}."]


def _ranges(numbers: set[int]) -> str:
    """Such as 1-3,5."""
    runs = (list(run) for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0][1]}-{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs)

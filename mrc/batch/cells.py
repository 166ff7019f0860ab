"""One cell for each trace, system, seed, policy and size, with the key that its result is saved under."""

import hashlib
import itertools
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache, partial

from mrc.analysis.setup import AnalysisSetup
from mrc.batch.fleet_cells import FleetCellOptions, choose_system
from mrc.batch.inputs import TraceInput
from mrc.batch.parcels import Parcel, pack
from mrc.batch.policy_sources import policy_digest
from mrc.batch.result import CellNames, describe_cell
from mrc.batch.traces import Source
from mrc.batch.user_files import Rename, file_named, with_policy_code, with_system_files
from mrc.catalog.system import System
from mrc.digests import code_version, digest_of
from mrc.errors import MrcError
from mrc.options.analysis import AnalysisOptions
from mrc.options.commands import CellOptions
from mrc.options.generating import RecipeScaleOptions
from mrc.options.policies import class_named
from mrc.policies.spec import PolicySpec
from mrc.units import Size

_MOST_CELLS = 1_000_000


@dataclass(frozen=True)
class Setting:
    """What the cells of one trace and system have in common."""

    options: AnalysisOptions | FleetCellOptions
    system: System | None

    def with_files(self, rename: Rename) -> "Setting":
        files = {name: rename(path) for name in ("model", "catalog") if (path := self.options.to_dict()[name])}
        return Setting(self.options.changed(**files), self.system and with_system_files(self.system, rename))

    @property
    def policies(self) -> list[str]:
        """Those of the tiers, the top one's aside."""
        return [tier.policy or self.system.policy for tier in self.system.tiers[1:]] if self.system else []


@dataclass(frozen=True)
class ShootoutCell:
    key: str
    names: CellNames
    source: Source
    setting: Setting
    policy: str
    #: Of the user's modules in this policy and the other tiers'. None if there are none.
    policy_digest: str | None
    #: The content of the user's files, by the path that the setting and the policy name.
    files: dict[str, bytes]
    #: Likewise the classes that were given in Python.
    classes: dict[str, Parcel]

    def __str__(self) -> str:
        return describe_cell(self.names)

    def with_files(self, paths: dict[str, str]) -> "ShootoutCell":
        def rename(name: str) -> str:
            return paths.get(name, name)

        return replace(self, setting=self.setting.with_files(rename), policy=with_policy_code(self.policy, rename))


def make_cells(
    traces: dict[str, TraceInput],
    systems: dict[str | None, str | None],
    policies: dict[str, PolicySpec],
    sizes: Collection[Size],
) -> list[ShootoutCell]:
    """A trace's cells lie together, so that it is loaded once and can then be let go."""
    count = sum(len(trace.sources) for trace in traces.values()) * len(systems) * len(policies) * len(sizes)
    if count > _MOST_CELLS:
        raise MrcError(f"that makes {count:,} cells, and a shootout takes up to {_MOST_CELLS:,}. Split it.")
    contents: dict[str, bytes] = {}
    parcel_of = cache(pack)

    def by_content(named: dict[str, bytes], classes: dict[str, Parcel], name: str) -> str:
        if cls := class_named(name):
            return classes.setdefault(name, parcel_of(cls)).digest
        if (path := file_named(name)) is None:
            return name
        named[name] = contents[name] = contents.get(name) or path.read_bytes()
        return hashlib.sha256(named[name]).hexdigest()

    cells, code_of = [], cache(policy_digest)
    for trace_name, trace in traces.items():
        pairings = []
        for (system, setting), name in itertools.product(_settings(trace.options, systems).items(), policies):
            files: dict[str, bytes] = {}
            classes: dict[str, Parcel] = {}
            text, rename = policies[name].written, partial(by_content, files, classes)
            code = code_of(text, *setting.policies)
            digest = digest_of(setting.with_files(rename), with_policy_code(text, rename), code)
            pairings.append((system, name, digest, (setting, text, code, files, classes)))
        for seed, (system, name, digest, rest), size in itertools.product(trace.sources, pairings, sizes):
            key = digest_of(trace.sources[seed].digest, digest, size[:2], seed, code_version())
            names = CellNames(trace=trace_name, system=system, seed=seed, policy=name, size_given=size.text)
            cells.append(ShootoutCell(key, names, trace.sources[seed], *rest))
    return cells


def _settings(options: CellOptions, systems: dict[str | None, str | None]) -> dict[str | None, Setting]:
    """Whatever can be refused without the trace is refused here, as is an option that no cell would heed."""
    one_cache, fleet = options.part(AnalysisOptions), options.part(FleetCellOptions)
    # To `analyze`, a tier is where the cache lies. To `simulate`, each is NAME=SIZE.
    if None in systems and len(options.tier) == 1 and "=" not in options.tier[0]:
        one_cache = one_cache.changed(tier=options.tier[0])
    else:
        fleet = fleet.changed(tier=options.tier or None)
    heeded = set(RecipeScaleOptions.declared).union(*((fleet if system else one_cache).given for system in systems))
    for name, entry in options.declared.items():
        if name not in heeded and entry.flag in options.changed_flags():
            need = "without" if any(systems) else "with"
            raise MrcError(f"the option {name} is only for cells {need} a system, and this shootout has none.")
    if None in systems:
        AnalysisSetup(one_cache)
    return {
        name: Setting(fleet, choose_system(path, fleet)) if path else Setting(one_cache, None)
        for name, path in systems.items()
    }

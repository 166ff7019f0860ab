"""One cell for each trace, system, seed, policy and size, with the key that its result is saved under."""

import hashlib
import itertools
from dataclasses import dataclass, replace
from functools import cache, partial

from mrc.batch import cache_cells as single_bench
from mrc.batch import fleet_cells as fleet_bench
from mrc.batch.digests import code_version, digest_of, policy_digest
from mrc.batch.inputs import PolicyEntrant, SystemEntrant, TraceEntrant
from mrc.batch.options import FleetCellOptions
from mrc.batch.traces import Source
from mrc.batch.user_files import Rename, file_named, with_option_files, with_policy_files, with_system_files
from mrc.catalog.system import System
from mrc.errors import MrcError
from mrc.options.analysis import AnalysisOptions
from mrc.results import Row
from mrc.units import parse_size

_MOST_CELLS = 1_000_000


@dataclass(frozen=True)
class Setting:
    """What the cells of one trace and system have in common."""

    options: AnalysisOptions | FleetCellOptions
    system: System | None

    def with_files(self, rename: Rename) -> "Setting":
        return Setting(with_option_files(self.options, rename), self.system and with_system_files(self.system, rename))

    @property
    def policies(self) -> list[str]:
        """Those of the tiers, the top one's aside."""
        return [level.policy or self.system.policy for level in self.system.tiers[1:]] if self.system else []


@dataclass(frozen=True)
class Cell:
    key: str
    #: The columns that say which cell a row is: trace, system, seed, policy and size_given.
    names: Row
    source: Source
    source_digest: str
    setting: Setting
    policy: str
    #: Of the user's code in this policy and the other tiers'. None if all are built in.
    policy_digest: str | None
    #: The content of the user's files, by the path that the setting and the policy name.
    files: dict[str, bytes]

    def __str__(self) -> str:
        return describe_cell(self.names)

    def with_files(self, paths: dict[str, str]) -> "Cell":
        def rename(name: str) -> str:
            return paths.get(name, name)

        return replace(self, setting=self.setting.with_files(rename), policy=with_policy_files(self.policy, rename))


def describe_cell(names: Row) -> str:
    system = f" on {names['system']}" if names.get("system") else ""
    seed = f", seed {names['seed']}" if names.get("seed") else ""
    return f"{names['policy']} at {names['size_given']} of {names['trace']}{system}{seed}"


def make_cells(
    traces: list[TraceEntrant], systems: list[SystemEntrant], policies: list[PolicyEntrant], sizes: list[str]
) -> list[Cell]:
    """A trace's cells lie together, so that it is loaded once and can then be let go."""
    if (count := sum(len(trace.sources) for trace in traces) * len(systems) * len(policies) * len(sizes)) > _MOST_CELLS:
        raise MrcError(f"that makes {count:,} cells, and a shootout takes up to {_MOST_CELLS:,}. Split it.")
    contents: dict[str, bytes] = {}

    def by_content(named: dict[str, bytes], name: str) -> str:
        if (path := file_named(name)) is None:
            return name
        named[name] = contents[name] = contents.get(name) or path.read_bytes()
        return hashlib.sha256(named[name]).hexdigest()

    cells, amounts, code_of = [], {size: parse_size(size)[:2] for size in sizes}, cache(policy_digest)
    for trace in traces:
        pairings = []
        for system in systems:
            setting = _setting(trace, system)
            for own in policies:
                files: dict[str, bytes] = {}
                rename = partial(by_content, files)
                code = code_of(own.choice.text, *setting.policies)
                digest = digest_of(setting.with_files(rename), with_policy_files(own.choice.text, rename), code)
                pairings.append((system.name, own.name, digest, (setting, own.choice.text, code, files)))
        for seed, source in trace.sources.items():
            content = source.digest
            for (system_name, policy, digest, rest), size in itertools.product(pairings, sizes):
                key = digest_of(content, digest, amounts[size], seed, code_version())
                names = {"trace": trace.name, "system": system_name, "seed": seed, "policy": policy, "size_given": size}
                cells.append(Cell(key, names, source, content, *rest))
    return cells


def _setting(trace: TraceEntrant, system: SystemEntrant) -> Setting:
    """Whatever can be refused without the trace is refused here, before any cell runs."""
    if system.given is None:
        single_bench.check_options(trace.options.single)
        return Setting(trace.options.single, None)
    return Setting(*fleet_bench.choose_system(system.given, trace.options.fleet))

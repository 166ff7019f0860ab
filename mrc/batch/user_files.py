"""The user's small files that a cell needs: policies, a catalog, a model's config. They travel with the cell."""

import hashlib
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from mrc.catalog.system import System
from mrc.files import atomic_output
from mrc.jit.folder import kernel_folder
from mrc.options.policies import CLASS
from mrc.policies.spec import with_layers_renamed

#: From what may be the path of a file to what stands for it. It leaves a name from the catalog as it is.
Rename = Callable[[str], str]


def with_policy_files(policy: str, rename: Rename) -> str:
    return with_layers_renamed(policy, lambda name: rename(name) if name.endswith(".py") else name)


def with_policy_code(policy: str, rename: Rename) -> str:
    """Classes are renamed too."""
    return re.sub(CLASS, lambda match: rename(match[0]), with_policy_files(policy, rename))


def with_system_files(system: System, rename: Rename) -> System:
    tiers = [replace(tier, policy=tier.policy and with_policy_code(tier.policy, rename)) for tier in system.tiers]
    model = system.model and rename(system.model)
    return system.changed(model=model, policy=with_policy_code(system.policy, rename), tiers=tuple(tiers))


def file_named(name: str) -> Path | None:
    """A model's folder stands for its config."""
    path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
    return path if path.is_file() else None


def paths_holding(files: dict[str, bytes]) -> dict[str, str]:
    """Where each content is found here: in the file itself, or in a copy if that is absent or has been edited."""
    return {
        name: name if _holds(file_named(name), content) else _copy(name, content) for name, content in files.items()
    }


def _holds(path: Path | None, content: bytes) -> bool:
    with suppress(OSError):
        return path is not None and path.read_bytes() == content
    return False


def _copy(name: str, content: bytes) -> str:
    """A policy's compiled code is found again by its path, so the same content always gets the same one."""
    folder = (kernel_folder() or Path(_scratch().name)) / "sent" / hashlib.sha256(content).hexdigest()[:32]
    path = folder / Path(name).name
    # Only a model's config may be named by its folder.
    file = path if path.suffix in (".py", ".json", ".toml") else path.with_name(f"{path.name}.json")
    if not _holds(file, content):
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_output(file) as scratch:
            scratch.write_bytes(content)
    return str(file)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="mrc-")

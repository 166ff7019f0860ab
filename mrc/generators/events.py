"""Things that happen to traffic. Each changes the prompts of some requests from some depth on, and nothing else."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mrc.generators.dice import Dice, Flags, Ints
from mrc.generators.keys import INSTANT, LONGEST_S, PERIOD, TOKENS, impossible, key, text
from mrc.generators.requests import Labels, Paths, Requests


def rewrite(paths: Paths, is_changed: Flags, depth_tokens: Ints | int, versions: Dice) -> Paths:
    """Give the changed rows other tokens from a depth on. Rows of one version still share what they shared before."""
    rows = np.repeat(np.arange(len(is_changed)), np.diff(paths.offsets))
    before = np.concatenate([[0], np.cumsum(paths.tokens)])
    start_tokens = before[:-1] - before[paths.offsets[rows]]
    kept = np.clip(np.where(is_changed, depth_tokens, 1 << 62)[rows] - start_tokens, 0, paths.tokens)
    renamed = Dice(np.broadcast_to(versions.words, is_changed.shape)[rows]).numbered(paths.chains).ids()
    chains, tokens = np.stack([paths.chains, renamed], axis=1), np.stack([kept, paths.tokens - kept], axis=1)
    return Paths.of_entries(2 * paths.offsets, chains.ravel(), tokens.ravel())


@dataclass(frozen=True, kw_only=True)
class Event(ABC):
    at_s: float = key(INSTANT, "when it begins", 0.0)
    workload: str | None = key(text, "the one workload that it touches; without it, all", None)
    tenant: str | None = key(text, "the one tenant that it touches; without it, all", None)

    @abstractmethod
    def apply(self, requests: Requests, dice: Dice) -> Requests: ...

    def _touched(self, requests: Requests) -> Flags:
        is_touched = requests.time_s >= self.at_s
        if self.tenant is not None:
            is_touched &= requests.tenant.codes == pc.index(requests.tenant.names, self.tenant).as_py()
        return is_touched


@dataclass(frozen=True, kw_only=True)
class _Rollout(Event):
    over_s: float = key(INSTANT, "each conversation switches at its own moment within this time; 0 is at once", 0.0)

    def _switched(self, requests: Requests, dice: Dice) -> Flags:
        moment_s = self.at_s + self.over_s * dice.numbered(requests.conversation).uniform("moment")
        return self._touched(requests) & (requests.time_s >= moment_s)


@dataclass(frozen=True, kw_only=True)
class PromptUpdate(_Rollout):
    depth_tokens: int = key(TOKENS, "where the new prompt first differs", 0)

    def apply(self, requests: Requests, dice: Dice) -> Requests:
        return replace(requests, paths=rewrite(requests.paths, self._switched(requests, dice), self.depth_tokens, dice))


@dataclass(frozen=True, kw_only=True)
class ModelRollout(_Rollout):
    model: str = key(text, "the name of the new model")

    def apply(self, requests: Requests, dice: Dice) -> Requests:
        is_switched = self._switched(requests, dice)
        names = requests.model.names.to_pylist()
        names += [] if self.model in names else [self.model]
        model = Labels(np.where(is_switched, names.index(self.model), requests.model.codes), pa.array(names))
        return replace(requests, model=model, paths=rewrite(requests.paths, is_switched, 0, dice))


@dataclass(frozen=True, kw_only=True)
class IndexSwitch(_Rollout):
    def apply(self, requests: Requests, dice: Dice) -> Requests:
        paths = rewrite(requests.paths, self._switched(requests, dice), requests.system_tokens, dice)
        return replace(requests, paths=paths)


@dataclass(frozen=True, kw_only=True)
class _Volatile(Event):
    depth_tokens: int = key(TOKENS, "where in the prompt it stands")
    until_s: float = key(PERIOD, "when it is taken out again", LONGEST_S)

    def check(self, where: str) -> None:
        if self.until_s <= self.at_s:
            raise impossible(f"{where}.until", f"{self.until_s:g}s", "after `at`", f"{self.at_s + 1:g}s")

    @abstractmethod
    def _versions(self, requests: Requests, dice: Dice) -> Dice: ...

    def apply(self, requests: Requests, dice: Dice) -> Requests:
        is_changed = self._touched(requests) & (requests.time_s < self.until_s)
        paths = rewrite(requests.paths, is_changed, self.depth_tokens, self._versions(requests, dice))
        return replace(requests, paths=paths)


@dataclass(frozen=True, kw_only=True)
class Timestamp(_Volatile):
    every_s: float = key(PERIOD, "how often the printed time changes", 1.0)

    def _versions(self, requests: Requests, dice: Dice) -> Dice:
        return dice.numbered((requests.time_s // self.every_s).astype(np.int64))


@dataclass(frozen=True, kw_only=True)
class Nonce(_Volatile):
    def _versions(self, requests: Requests, dice: Dice) -> Dice:
        return dice.numbered(requests.request)


@dataclass(frozen=True, kw_only=True)
class SessionId(_Volatile):
    def _versions(self, requests: Requests, dice: Dice) -> Dice:
        return dice.numbered(requests.conversation)


EVENTS: dict[str, type[Event]] = {
    "prompt-update": PromptUpdate,
    "model-rollout": ModelRollout,
    "index-switch": IndexSwitch,
    "timestamp": Timestamp,
    "nonce": Nonce,
    "session-id": SessionId,
}

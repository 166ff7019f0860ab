"""Things that happen to traffic. Each changes the prompts of some requests from some depth on, and nothing else."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from msgspec import Meta

from mrc.generators.keys import LONGEST_S, Period, RecipeTable, Seconds, Text, Tokens
from mrc.generators.requests import GeneratedRequests, entries_of
from mrc.generators.rng import Flags, Ints, Rng
from mrc.options.tables import impossible
from mrc.trace.columns import label_column
from mrc.trace.entries import Entries


def rewrite(paths: Entries, is_changed: Flags, depth_tokens: Ints | int, versions: Rng) -> Entries:
    """Give the changed rows other tokens from a depth on. Rows of one version still share what they shared before."""
    kept = np.clip(np.where(is_changed, depth_tokens, 1 << 62)[paths.rows] - paths.starts(), 0, paths.tokens)
    renamed = Rng(np.broadcast_to(versions.states, is_changed.shape)[paths.rows]).numbered(paths.chains).ids()
    halves = entries_of([(paths.chains, kept), (renamed, paths.tokens - kept)])
    return halves._replace(rows=paths.rows[halves.rows])


class Event(RecipeTable, frozen=True, kw_only=True, tag_field="kind"):
    at_s: Annotated[Seconds, Meta(description="start")] = Seconds(0)
    workload: Annotated[Text | None, Meta(description="only this workload")] = None
    tenant: Annotated[Text | None, Meta(description="only this tenant")] = None

    def apply(self, requests: GeneratedRequests, rng: Rng) -> GeneratedRequests:
        raise NotImplementedError

    def _touched(self, requests: GeneratedRequests) -> Flags:
        is_touched = requests.time_s >= self.at_s
        if self.tenant is not None:
            is_touched &= requests.tenant.indices.to_numpy() == requests.tenant.dictionary.index(self.tenant).as_py()
        return is_touched


class Rollout(Event, frozen=True, kw_only=True):
    over_s: Annotated[Seconds, Meta(description="time over which conversations switch")] = Seconds(0)

    def _switched(self, requests: GeneratedRequests, rng: Rng) -> Flags:
        moment_s = self.at_s + self.over_s * rng.numbered(requests.conversation).uniform("moment")
        return self._touched(requests) & (requests.time_s >= moment_s)


class PromptUpdate(Rollout, frozen=True, kw_only=True, tag="prompt-update"):
    depth_tokens: Annotated[Tokens, Meta(description="where the new prompt first differs")] = 0

    def apply(self, requests: GeneratedRequests, rng: Rng) -> GeneratedRequests:
        return replace(requests, paths=rewrite(requests.paths, self._switched(requests, rng), self.depth_tokens, rng))


class ModelRollout(Rollout, frozen=True, kw_only=True, tag="model-rollout"):
    model: Annotated[Text, Meta(description="the new model, which shares nothing")]

    def apply(self, requests: GeneratedRequests, rng: Rng) -> GeneratedRequests:
        is_switched = self._switched(requests, rng)
        names = list(dict.fromkeys([*requests.model.dictionary.to_pylist(), self.model]))
        model = label_column(np.where(is_switched, names.index(self.model), requests.model.indices.to_numpy()), names)
        return replace(requests, model=model, paths=rewrite(requests.paths, is_switched, 0, rng))


class IndexSwitch(Rollout, frozen=True, kw_only=True, tag="index-switch"):
    def apply(self, requests: GeneratedRequests, rng: Rng) -> GeneratedRequests:
        paths = rewrite(requests.paths, self._switched(requests, rng), requests.system_tokens, rng)
        return replace(requests, paths=paths)


class Volatile(Event, frozen=True, kw_only=True):
    depth_tokens: Annotated[Tokens, Meta(description="where the changing value stands")]
    until_s: Annotated[Period, Meta(description="when it is removed")] = Period(LONGEST_S)

    def __post_init__(self) -> None:
        if self.until_s <= self.at_s:
            raise impossible(".until", f"{self.until_s:g}s", "after `at`", f"{self.at_s + 1:g}s")

    def _versions(self, requests: GeneratedRequests, rng: Rng) -> Rng:
        raise NotImplementedError

    def apply(self, requests: GeneratedRequests, rng: Rng) -> GeneratedRequests:
        is_changed = self._touched(requests) & (requests.time_s < self.until_s)
        paths = rewrite(requests.paths, is_changed, self.depth_tokens, self._versions(requests, rng))
        return replace(requests, paths=paths)


class Timestamp(Volatile, frozen=True, kw_only=True, tag="timestamp"):
    every_s: Annotated[Period, Meta(description="how often it changes")] = Period("1s")

    def _versions(self, requests: GeneratedRequests, rng: Rng) -> Rng:
        return rng.numbered((requests.time_s // self.every_s).astype(np.int64))


class Nonce(Volatile, frozen=True, kw_only=True, tag="nonce"):
    def _versions(self, requests: GeneratedRequests, rng: Rng) -> Rng:
        return rng.numbered(requests.request)


class SessionId(Volatile, frozen=True, kw_only=True, tag="session-id"):
    def _versions(self, requests: GeneratedRequests, rng: Rng) -> Rng:
        return rng.numbered(requests.conversation)


AnyEvent = PromptUpdate | ModelRollout | IndexSwitch | Timestamp | Nonce | SessionId

"""Conversations: chat, agents and RAG are this one model with different numbers.

A prompt is a common preamble, the tenant's system prompt, any documents, the history and a new message.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.generators.arrivals import Starts
from mrc.generators.dice import Dice, Flags, Floats, Ints, Zipf
from mrc.generators.documents import Documents, Index
from mrc.generators.events import Event, IndexSwitch
from mrc.generators.history import APPEND, OPEN, REGENERATE, History, Rules, Turns, grow
from mrc.generators.keys import EXPONENT, SHARE, TOKENS, ListOf, Number, Table, flag, impossible, key, text
from mrc.generators.requests import Columns, Labels, Paths, Requests, cut, length
from mrc.generators.spread import FAN_OUTS, LENGTHS, Spread
from mrc.generators.threads import Dialogue, Threads, latest, places_within
from mrc.generators.workload import BATCH_ROWS, Batch, Setting, Workload
from mrc.trace import PrefixTrace

MOST_TENANTS = 100_000
_MOST_ROWS_PER_CONVERSATION = 1_000_000
# What stands before the history is cut here, so that a message and a reply always fit.
_HEAD_SHARE = 0.9


def _tenants(value: Any, where: str) -> tuple[str, ...]:
    if not isinstance(value, list):
        return tuple(f"tenant-{rank + 1}" for rank in range(Number(1, MOST_TENANTS, whole=True)(value, where)))
    names = ListOf(text)(value, where)
    if not 0 < len(names) == len(set(names)):
        raise MrcError(f"{where} must be a number of tenants, or a list of one or more different names.")
    return names


@dataclass(frozen=True, kw_only=True)
class Subagents(Dialogue):
    share: float = key(SHARE, "share of new messages that wait for sub-agents")
    count: Spread = key(FAN_OUTS, "sub-agents that run side by side", Spread.fixed(1))
    inherit: float = key(SHARE, "share that fork the parent's context; the rest start from the system prompt", 0.0)


@dataclass(frozen=True, kw_only=True)
class Conversations(Dialogue, Workload):
    trace_type = PrefixTrace

    model: str = key(text, "the `model` of its requests", "llama-3.1-70b")
    tenants: tuple[str, ...] = key(_tenants, "how many, or their names; each has a system prompt", ("tenant-1",))
    tenant_zipf: float = key(EXPONENT, "Zipf exponent of the tenants' shares of the conversations", 1.0)
    common_tokens: int = key(TOKENS, "length of a preamble that all tenants share", 0)
    system_tokens: Spread = key(LENGTHS, "length of a tenant's system prompt, after the preamble", Spread.fixed(0))
    system_share: float = key(SHARE, "share of conversations that use their tenant's system prompt", 1.0)
    context_limit_tokens: int = key(Number(32, 10**9, whole=True), "most tokens in a prompt and its reply", 1_000_000)
    compact_to: float = key(SHARE, "share of its room that the history is rewritten to at the limit", 0.25)
    reasoning: float = key(SHARE, "share of each reply that later prompts leave out", 0.0)
    cache_replies: bool = key(flag, "whether replies are cached; hashed logs show prompts only", True)
    documents: Documents | None = key(Table(Documents), "retrieval", None)
    subagents: Subagents | None = key(Table(Subagents), "forks into sub-agents", None)

    def check(self, where: str) -> None:
        super().check(where)
        head_tokens = self.common_tokens + self.system_tokens.median
        head_tokens += self.documents.per_request * self.documents.tokens.median if self.documents else 0
        if self.context_limit_tokens < (least := round(head_tokens / _HEAD_SHARE)):
            rule = "large enough that the system prompt and documents fill at most 90% of it"
            raise impossible(f"{where}.context_limit_tokens", self.context_limit_tokens, rule, least)
        if self.subagents and self.rows_per_arrival > _MOST_ROWS_PER_CONVERSATION:
            raise MrcError(
                f"{where}.subagents: a conversation would have {self.rows_per_arrival:,.0f} requests on average, and "
                f"the most is {_MOST_ROWS_PER_CONVERSATION:,}. Lower their share, count or turns."
            )

    @property
    def rows_per_arrival(self) -> float:
        turns = self.turns.whole_mean
        if not (forks := self.subagents):
            return turns
        new_messages = (turns - 1) * (1 - self.edit - self.regenerate - self.restart)
        return turns + new_messages * forks.share * forks.count.whole_mean * forks.turns.whole_mean

    def can_feel(self, event: Event) -> bool:
        return event.tenant in (None, *self.tenants) and (bool(self.documents) or not isinstance(event, IndexSwitch))

    def batches(self, setting: Setting) -> Iterator[Batch]:
        population = Population(self, setting)
        for starts in population.clock.starts(max(1, int(BATCH_ROWS / self.rows_per_arrival))):
            yield Batch(setting.with_events(population.requests(starts)).table(), starts.complete_s)


@dataclass(frozen=True)
class _Played:
    """The turns of some threads. `conversation` is an index into the batch's starts."""

    conversation: Ints
    elapsed_s: Floats
    dice: Dice
    head: Columns
    history: History

    def columns(self) -> Columns:
        return [*self.head, *zip(self.history.chains, self.history.tokens, strict=True)]


class Population:
    """One seed's tenants, documents and conversations."""

    def __init__(self, workload: Conversations, setting: Setting) -> None:
        self._workload, self._setting = workload, setting
        self._context = context = setting.scale.context
        self._limit_tokens = min(max(32, round(workload.context_limit_tokens * context)), 2**31 - 1)
        self._rules = Rules(1 - workload.reasoning, workload.compact_to, workload.cache_replies)
        self._index = workload.documents and Index(workload.documents, setting.dice.named("index"), context)
        self._popularity = Zipf(len(workload.tenants), workload.tenant_zipf)
        self.tenant_names = pa.array(workload.tenants)
        # A few popular tenants carry most traffic, so their lengths must not depend on the seed. Multiples of the
        # golden ratio give the first the median, and spread the others evenly around it.
        shares = (0.5 + np.arange(len(workload.tenants)) * (np.sqrt(5) - 1) / 2) % 1
        self._system_tokens = np.append(0, np.rint(workload.system_tokens.at(shares) * context)).astype(np.int64)
        self.chains_used = 1 + len(workload.tenants)
        self.clock = setting.clock(workload.arrivals)

    def requests(self, starts: Starts) -> Requests:
        """Every request of the conversations that begin at `starts`."""
        workload, dice = self._workload, self._setting.dice.named("conversations").numbered(starts.numbers)
        tenant, prompt = self.tenants(dice)
        threads = Threads(workload, dice, starts.luck, self._context)
        threads.gap_s[threads.turn == 0] = 0
        forks = workload.subagents and self._fork(threads, workload.subagents)
        elapsed_s = threads.elapsed_s()
        time_s = self.clock.after(starts.time_s[threads.thread], elapsed_s)
        queried = latest(self._retrieves_anew(threads))
        head = self.head(prompt[threads.thread], threads.dice[queried], time_s[queried])
        played = _Played(threads.thread, elapsed_s, threads.dice, head, self._grow(threads, head))
        parts = [played]
        if workload.subagents and forks:
            parts.append(self._play_subagents(played, *forks, workload.subagents))
            time_s = np.concatenate(
                [time_s, self.clock.after(starts.time_s[parts[1].conversation], parts[1].elapsed_s)]
            )
        conversation = np.concatenate([part.conversation for part in parts])
        return Requests(
            time_s=time_s,
            input_tokens=np.concatenate([length(part.head) + part.history.prompt_tokens for part in parts]),
            output_tokens=np.concatenate([part.history.reply_tokens for part in parts]),
            conversation=self._own_ids(starts.numbers)[conversation],
            tenant=Labels(tenant[conversation], self.tenant_names),
            model=Labels.same(workload.model, len(time_s)),
            request_class=Labels(
                np.repeat(np.arange(len(parts)), [len(part.conversation) for part in parts]),
                pa.array([workload.name, f"{workload.name}-subagent"][: 2 if workload.subagents else 1]),
            ),
            paths=Paths.joined([Paths.of_columns(part.columns()) for part in parts]),
            system_tokens=np.concatenate([length(part.head[:2]) for part in parts]),
            request=np.concatenate([part.dice.words for part in parts]).view(np.int64),
        )

    def tenants(self, conversations: Dice) -> tuple[Ints, Ints]:
        """Each conversation's tenant, and the chain of its system prompt, which is 0 for none."""
        tenant = self._popularity.ranks(conversations.uniform("tenant"))
        return tenant, (1 + tenant) * conversations.chance("system", self._workload.system_share)

    def head(self, prompt: Ints, queries: Dice, time_s: Floats) -> Columns:
        """What stands before the history: the preamble, the system prompt and the documents."""
        common_tokens = round(self._workload.common_tokens * self._context)
        head = [
            (self._own_ids(np.zeros_like(prompt)), np.full_like(prompt, common_tokens)),
            (self._own_ids(prompt), self._system_tokens[prompt]),
        ]
        head += self._index.retrieve(queries, time_s, head[1][0]) if self._index else []
        cut(head, np.full_like(prompt, int(_HEAD_SHARE * self._limit_tokens)))
        return head

    def _own_ids(self, numbers: Ints) -> Ints:
        return numbers * self._setting.workloads + self._setting.place

    def _retrieves_anew(self, threads: Threads) -> Flags:
        refresh = self._workload.documents.refresh if self._workload.documents else 0
        refreshes = threads.dice.chance("refresh", refresh) & (threads.action != REGENERATE)
        return np.asarray(refreshes | (threads.action == OPEN))

    def _grow(self, threads: Threads, head: Columns) -> History:
        is_moved = head[-1][0] != np.roll(head[-1][0], 1)
        room_tokens = self._limit_tokens - length(head)
        turns = Turns(threads.action, threads.message_tokens, threads.reply_tokens, room_tokens, is_moved)
        history = grow(turns, self._rules)
        history.chains[:] = self._own_ids(history.chains + self.chains_used)
        self.chains_used += history.chains_used
        return history

    def _fork(self, parents: Threads, subagents: Subagents) -> tuple[Ints, Threads] | None:
        """Start sub-agents, and delay the parents' next turns until they end. Returns the turn that forked each."""
        waiting = np.flatnonzero((parents.action == APPEND) & parents.dice.chance("fork", subagents.share))
        if not len(waiting):
            return None
        fork, sibling = places_within(subagents.count.draw_whole(parents.dice[waiting], "siblings"))
        dice = parents.dice[waiting[fork]].named("subagents").numbered(sibling)
        children = Threads(subagents, dice, dice.uniform("luck"), self._context)
        busy_s = children.elapsed_s()[children.last_rows]
        parents.gap_s[waiting] += np.maximum.reduceat(busy_s, np.flatnonzero(sibling == 0))
        return waiting[fork] - 1, children

    def _play_subagents(self, parents: _Played, forked_at: Ints, children: Threads, subagents: Subagents) -> _Played:
        rows = forked_at[children.thread]
        head = [(chains[rows], tokens[rows]) for chains, tokens in parents.columns()[: len(parents.head) + 1]]
        inherits = children.dice[children.last_rows].chance("inherit", subagents.inherit)[children.thread]
        inherits &= length(head) <= _HEAD_SHARE * self._limit_tokens
        for _, tokens in head[2:]:
            tokens *= inherits
        history = self._grow(children, head)
        elapsed_s = parents.elapsed_s[rows] + children.elapsed_s()
        return _Played(parents.conversation[rows], elapsed_s, children.dice, head, history)

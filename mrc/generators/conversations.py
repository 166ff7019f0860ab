"""Conversations: chat, agents and RAG are this one model with different numbers.

A prompt is a common preamble, the tenant's system prompt, any documents, the history and a new message.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from mrc.errors import MrcError
from mrc.generators.arrivals import Starts
from mrc.generators.dialogue import Dialogue, DialogueTurns
from mrc.generators.distribution import FanOut, Length
from mrc.generators.documents import Documents, Index
from mrc.generators.events import Event, IndexSwitch
from mrc.generators.history import APPEND, OPEN, REGENERATE, History, HistoryRules, Turns, grow
from mrc.generators.keys import Exponent, Share, Text, Tokens
from mrc.generators.requests import Columns, GeneratedRequests, cut, entries_of, following_columns, length, tool_columns
from mrc.generators.rng import GOLDEN_RATIO, Flags, Floats, Ints, Rng, Zipf
from mrc.generators.workload import BATCH_ROWS, Name, RowBatch, WorkloadArrivals, WorkloadParams
from mrc.options.tables import impossible
from mrc.trace.columns import label_column, latest, places_within
from mrc.trace.entries import Entries

MOST_TENANTS = 100_000
_MOST_ROWS_PER_CONVERSATION = 1_000_000
# What stands before the history is cut here, so that a message and a reply always fit.
_HEAD_SHARE = 0.9

TenantCount = Annotated[int, Meta(ge=1, le=MOST_TENANTS)]


class Subagents(Dialogue, frozen=True, kw_only=True):
    share: Annotated[Share, Meta(description="share of messages that wait for sub-agents")]
    count: Annotated[FanOut, Meta(description="sub-agents side by side")] = FanOut(1)
    inherit: Annotated[Share, Meta(description="those forking the parent's context, if under 90% full")] = 0.0


class Conversations(Dialogue, frozen=True, kw_only=True, dict=True, tag_field="kind", tag="conversations"):
    name: Name
    arrivals: WorkloadArrivals
    model: Annotated[Text, Meta(description="label in the trace")] = "llama-3.1-70b"
    tenants: Annotated[TenantCount | tuple[Text, ...], Meta(description="a count, or names by popularity")] = 1
    tenant_zipf: Annotated[Exponent, Meta(description="Zipf exponent of tenants' popularity")] = 1.0
    common_tokens: Annotated[Tokens, Meta(description="preamble of all tenants")] = 0
    system_tokens: Annotated[Length, Meta(description="a tenant's system prompt, whatever the seed")] = Length(0)
    system_share: Annotated[Share, Meta(description="share that use a system prompt")] = 1.0
    context_limit_tokens: Annotated[int, Meta(ge=32, le=10**9, description="most tokens in prompt plus reply")] = 10**6
    compact_to: Annotated[Share, Meta(description="share of its room that overflowing history shrinks to")] = 0.25
    reasoning: Annotated[Share, Meta(description="share of replies that later prompts omit")] = 0.0
    cache_replies: Annotated[bool, Meta(description="false mimics a log of prompts only")] = True
    documents: Annotated[Documents | None, Meta(description="retrieval")] = None
    subagents: Annotated[Subagents | None, Meta(description="forks into sub-agents")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.tenants, tuple) and not 0 < len(self.tenants) == len(set(self.tenants)):
            raise MrcError(".tenants must be a number of tenants, or a list of one or more different names.")
        head_tokens = self.common_tokens + self.system_tokens.median
        head_tokens += self.documents.per_request * self.documents.tokens.median if self.documents else 0
        if self.context_limit_tokens < (least := round(head_tokens / _HEAD_SHARE)):
            rule = "large enough that the system prompt and documents fill at most 90% of it"
            raise impossible(".context_limit_tokens", self.context_limit_tokens, rule, least)
        if self.subagents and self.rows_per_arrival > _MOST_ROWS_PER_CONVERSATION:
            raise MrcError(
                f".subagents: a conversation would have {self.rows_per_arrival:,.0f} requests on average, and "
                f"the most is {_MOST_ROWS_PER_CONVERSATION:,}. Lower their share, count or turns."
            )

    @cached_property
    def tenant_names(self) -> list[str]:
        if isinstance(self.tenants, tuple):
            return list(self.tenants)
        return [f"tenant-{rank + 1}" for rank in range(self.tenants)]

    @cached_property
    def rows_per_arrival(self) -> float:
        turns = self.turns.whole_mean
        if not (forks := self.subagents):
            return turns
        new_messages = (turns - 1) * (1 - self.edit - self.regenerate - self.restart)
        return turns + new_messages * forks.share * forks.count.whole_mean * forks.turns.whole_mean

    def is_touched_by(self, event: Event) -> bool:
        has_target = bool(self.documents) or not isinstance(event, IndexSwitch)
        return has_target and event.workload in (None, self.name) and event.tenant in (None, *self.tenant_names)

    def batches(self, params: WorkloadParams) -> Iterator[RowBatch]:
        population = Population(self, params)
        for starts in population.arrival_process.starts(max(1, int(BATCH_ROWS / self.rows_per_arrival))):
            yield RowBatch(params.with_events(population.requests(starts)).table(), starts.complete_s)


class _GrownTurns(NamedTuple):
    """The turns of some dialogues. `conversation` is an index into the batch's starts."""

    conversation: Ints
    elapsed_s: Floats
    rng: Rng
    head: Columns
    history: History

    def columns(self) -> Columns:
        return [*self.head, *zip(self.history.chains, self.history.tokens, strict=True)]


class Population:
    """One seed's tenants, documents and conversations."""

    def __init__(self, workload: Conversations, params: WorkloadParams) -> None:
        self._workload, self._params = workload, params
        self._context = context = params.scale.context
        self._limit_tokens = min(max(32, round(workload.context_limit_tokens * context)), 2**31 - 1)
        self._rules = HistoryRules(1 - workload.reasoning, workload.compact_to, workload.cache_replies)
        self._index = workload.documents and Index(workload.documents, params.rng.named("index"), context)
        self._popularity = Zipf(len(workload.tenant_names), workload.tenant_zipf)
        # A few popular tenants carry most traffic, so their lengths must not depend on the seed. Multiples of the
        # golden ratio give the first the median, and spread the others evenly around it.
        shares = (0.5 + np.arange(len(workload.tenant_names)) * GOLDEN_RATIO) % 1
        self._system_tokens = np.append(0, np.rint(workload.system_tokens.at(shares) * context)).astype(np.int64)
        self.chains_used = 1 + len(workload.tenant_names)
        self.arrival_process = params.arrival_process(workload.arrivals)

    def requests(self, starts: Starts) -> GeneratedRequests:
        """Every request of the conversations that begin at `starts`."""
        workload, rng = self._workload, self._params.rng.named("conversations").numbered(starts.numbers)
        tenant, prompt = self.tenants(rng)
        turns = DialogueTurns(workload, rng, starts.quantile, self._context)
        turns.gap_s[turns.turn == 0] = 0
        forks = workload.subagents and self._fork(turns, workload.subagents)
        elapsed_s = turns.elapsed_s()
        time_s = self.arrival_process.after(starts.time_s[turns.dialogue], elapsed_s)
        queried = latest(self._retrieves_anew(turns))
        head = self.head(prompt[turns.dialogue], turns.rng[queried], time_s[queried])
        parents = _GrownTurns(turns.dialogue, elapsed_s, turns.rng, head, self._grow(turns, head))
        parts, paths = [parents], entries_of(parents.columns())
        follows = np.where(turns.turn > 0, np.arange(len(time_s)) - 1, -1)
        after_tool_result = turns.after_tool_result
        if workload.subagents and forks:
            forked_at, calls = forks
            after_tool_result = np.append(after_tool_result, calls.after_tool_result)
            before = len(time_s) + np.arange(len(calls.turn)) - 1
            follows = np.append(follows, np.where(calls.turn > 0, before, forked_at[calls.dialogue]))
            children = self._grow_subagents(parents, *forks, workload.subagents)
            parts.append(children)
            rows, chains, tokens = entries_of(children.columns())
            paths = Entries(*map(np.append, paths, (rows + len(time_s), chains, tokens)))
            children_s = self.arrival_process.after(starts.time_s[children.conversation], children.elapsed_s)
            time_s = np.append(time_s, children_s)
        conversation = np.concatenate([part.conversation for part in parts])
        part_of_row, _ = places_within(np.array([len(part.conversation) for part in parts]))
        classes = [workload.name, f"{workload.name}-subagent"][: 2 if workload.subagents else 1]
        calls_tools = workload.calls_tools or (workload.subagents and workload.subagents.calls_tools)
        tools = tool_columns(after_tool_result) if calls_tools else {}
        return GeneratedRequests(
            time_s=time_s,
            input_tokens=np.concatenate([length(part.head) + part.history.prompt_tokens for part in parts]),
            output_tokens=np.concatenate([part.history.reply_tokens for part in parts]),
            conversation=self._unique_ids(starts.numbers)[conversation],
            tenant=label_column(tenant[conversation], workload.tenant_names),
            model=label_column(np.zeros_like(conversation), [workload.model]),
            request_class=label_column(part_of_row, classes),
            paths=paths,
            system_tokens=np.concatenate([length(part.head[:2]) for part in parts]),
            request=np.concatenate([part.rng.states for part in parts]).view(np.int64),
            following=tools | following_columns(conversation, time_s, follows),
        )

    def tenants(self, conversations: Rng) -> tuple[Ints, Ints]:
        """Each conversation's tenant, and the chain of its system prompt, which is 0 for none."""
        tenant = self._popularity.ranks(conversations.uniform("tenant"))
        return tenant, (1 + tenant) * conversations.chance("system", self._workload.system_share)

    def head(self, prompt: Ints, queries: Rng, time_s: Floats) -> Columns:
        """What stands before the history: the preamble, the system prompt and the documents."""
        common_tokens = round(self._workload.common_tokens * self._context)
        head = [
            (self._unique_ids(np.zeros_like(prompt)), np.full_like(prompt, common_tokens)),
            (self._unique_ids(prompt), self._system_tokens[prompt]),
        ]
        head += self._index.retrieve(queries, time_s, head[1][0]) if self._index else []
        cut(head, np.full_like(prompt, int(_HEAD_SHARE * self._limit_tokens)))
        return head

    def _unique_ids(self, numbers: Ints) -> Ints:
        return numbers * self._params.workloads + self._params.place

    def _retrieves_anew(self, turns: DialogueTurns) -> Flags:
        refresh = self._workload.documents.refresh if self._workload.documents else 0
        refreshes = turns.rng.chance("refresh", refresh) & (turns.action != REGENERATE)
        return np.asarray(refreshes | (turns.action == OPEN))

    def _grow(self, turns: DialogueTurns, head: Columns) -> History:
        is_moved = head[-1][0] != np.roll(head[-1][0], 1)
        room_tokens = self._limit_tokens - length(head)
        played = Turns(turns.action, turns.message_tokens, turns.reply_tokens, room_tokens, is_moved)
        history = grow(played, self._rules)
        history.chains[:] = self._unique_ids(history.chains + self.chains_used)
        self.chains_used += history.chains_used
        return history

    def _fork(self, parents: DialogueTurns, subagents: Subagents) -> tuple[Ints, DialogueTurns] | None:
        """Start sub-agents, and delay the parents' next turns until they end. Returns the turn that forked each."""
        waiting = np.flatnonzero((parents.action == APPEND) & parents.rng.chance("fork", subagents.share))
        if not len(waiting):
            return None
        fork, sibling = places_within(subagents.count.draw_whole(parents.rng[waiting], "siblings"))
        rng = parents.rng[waiting[fork]].named("subagents").numbered(sibling)
        children = DialogueTurns(subagents, rng, rng.uniform("luck"), self._context)
        busy_s = children.elapsed_s()[children.last_rows]
        parents.gap_s[waiting] += np.maximum.reduceat(busy_s, np.flatnonzero(sibling == 0))
        parents.after_tool_result[waiting] = True
        return waiting[fork] - 1, children

    def _grow_subagents(
        self, parents: _GrownTurns, forked_at: Ints, children: DialogueTurns, subagents: Subagents
    ) -> _GrownTurns:
        rows = forked_at[children.dialogue]
        head = [(chains[rows], tokens[rows]) for chains, tokens in parents.columns()[: len(parents.head) + 1]]
        inherits = children.rng[children.last_rows].chance("inherit", subagents.inherit)[children.dialogue]
        inherits &= length(head) <= _HEAD_SHARE * self._limit_tokens
        for _, tokens in head[2:]:
            tokens *= inherits
        history = self._grow(children, head)
        elapsed_s = parents.elapsed_s[rows] + children.elapsed_s()
        return _GrownTurns(parents.conversation[rows], elapsed_s, children.rng, head, history)

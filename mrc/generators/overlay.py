"""Sharing for a trace that has lengths only. Its rows stay as they are, and a recipe says which of them go together."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.generators.conversations import Conversations, Population
from mrc.generators.events import rewrite
from mrc.generators.recipe import Recipe
from mrc.generators.requests import GeneratedRequests, cut, entries_of, length
from mrc.generators.rng import Floats, Ints
from mrc.jit import kernel
from mrc.trace import PrefixTrace
from mrc.trace.columns import label_column, latest

#: A row chooses among this many waiting conversations, which bounds the work per row.
MOST_CANDIDATES = 64


class Rows(NamedTuple):
    """What is known or drawn for each row, before it is known which conversation it belongs to."""

    time_s: Floats
    input_tokens: Ints
    #: The length of a follow-up to this row, before its new message.
    context_tokens: Ints
    #: The context that this row would best follow.
    wanted_tokens: Ints
    #: The turns of its conversation, should it open one.
    turns: Ints
    #: When a follow-up to it is due, and when one is no longer expected.
    due_s: Floats
    overdue_s: Floats


def openers(rows: Rows) -> Ints:
    """The first row of each row's conversation. A row follows the due conversation that fits it best, if any fits."""
    opener = np.empty(len(rows.time_s), np.int64)
    _link(rows, np.argsort(rows.due_s, kind="stable"), opener)
    return opener


@kernel
def _link(rows: Rows, by_due: Ints, opener: Ints) -> None:
    turns_left = np.zeros(len(opener), np.int64)
    waiting = np.full(MOST_CANDIDATES, -1)
    called = admitted = 0
    for row in range(len(opener)):
        # Two at a time drain any backlog, and do not flush the candidates when many fall due at once.
        stop = admitted + 2
        while (
            admitted < stop and called < row and by_due[called] < row and rows.due_s[by_due[called]] <= rows.time_s[row]
        ):
            if turns_left[by_due[called]] > 0:
                waiting[admitted % MOST_CANDIDATES] = by_due[called]
                admitted += 1
            called += 1
        best_slot, best_misfit = -1, 1 << 62
        for slot in range(MOST_CANDIDATES):
            last = waiting[slot]
            if last >= 0 and rows.time_s[row] <= rows.overdue_s[last]:
                misfit = abs(rows.context_tokens[last] - rows.wanted_tokens[row])
                if rows.context_tokens[last] < rows.input_tokens[row] and misfit < best_misfit:
                    best_slot, best_misfit = slot, misfit
        if best_slot < 0:
            opener[row], turns_left[row] = row, rows.turns[row] - 1
        else:
            last = waiting[best_slot]
            opener[row], turns_left[row] = opener[last], turns_left[last] - 1
            waiting[best_slot] = -1


def overlay(trace: PrefixTrace, recipe: Recipe) -> pa.Table:
    """The trace's times, lengths and models, with the tenants, conversations and events of the first workload."""
    workload, params = recipe.workloads[0], recipe.params_of(0)._replace(workloads=1)
    if not isinstance(workload, Conversations):
        raise MrcError("sharing can only come from a recipe of conversations, such as chat, agent or rag.")
    real_time_s = trace.numbers("time_s", np.float64)
    time_s = real_time_s - real_time_s[0]
    input_tokens, output_tokens = (trace.numbers(name, np.int64) for name in ("input_tokens", "output_tokens"))
    numbers = np.arange(len(trace))
    rng = params.rng.numbered(numbers)
    gap_s = workload.gaps_s(rng)
    rows = Rows(
        time_s=time_s,
        input_tokens=input_tokens,
        context_tokens=input_tokens + (output_tokens * (1 - workload.reasoning)).astype(np.int64),
        wanted_tokens=input_tokens - workload.message_tokens.draw_whole(rng, "message"),
        turns=workload.turns.draw_whole(rng, "turns"),
        due_s=time_s + gap_s,
        # In thin traffic a follow-up must be able to wait for a row that fits.
        overdue_s=time_s + 2 * gap_s + MOST_CANDIDATES * time_s[-1] / len(time_s),
    )
    opener = openers(rows)
    refresh = workload.documents.refresh if workload.documents else 0
    starts_afresh = (opener == numbers) | rng.chance("refresh", refresh) | rng.chance("restart", workload.restart)
    # The row that began the history which each row extends.
    base, order = np.empty_like(opener), np.argsort(opener, kind="stable")
    base[order] = order[latest(starts_afresh[order])]

    population = Population(workload, params)
    tenant, prompt = population.tenants(rng[opener])
    head = population.head(prompt, rng[base], time_s[base])
    # A first prompt keeps at least one token of its own, however long the system prompt was meant to be.
    cut(head, np.maximum(input_tokens[base] - 1, 0))
    history_tokens = input_tokens - length(head)
    cached_reply_tokens = output_tokens * workload.cache_replies
    lasting_chains = population.chains_used + base
    if workload.reasoning:
        tail = [(lasting_chains, history_tokens), (population.chains_used + len(trace) + numbers, cached_reply_tokens)]
    else:
        tail = [(lasting_chains, history_tokens + cached_reply_tokens)]

    model, model_names = trace.labels("model")
    requests = GeneratedRequests(
        time_s=time_s,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        conversation=opener,
        tenant=label_column(tenant, workload.tenant_names),
        model=label_column(model, [name or workload.model for name in model_names]),
        request_class=label_column(np.zeros_like(numbers), [workload.name]),
        # Models share nothing, so each but the first has a tree of its own.
        paths=rewrite(entries_of(head + tail), model > 0, 0, params.rng.named("model").numbered(model)),
        system_tokens=length(head[:2]),
        request=numbers,
    )
    return params.with_events(requests).table().set_column(0, "time_s", [real_time_s])

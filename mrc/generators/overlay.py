"""Sharing for a trace that has lengths only. Its rows stay as they are, and a recipe says which of them go together."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.generators.conversations import Conversations, Population
from mrc.generators.dice import Floats, Ints
from mrc.generators.events import rewrite
from mrc.generators.generate import setting_of
from mrc.generators.recipe import Recipe
from mrc.generators.requests import Labels, Paths, Requests, cut, length
from mrc.generators.threads import latest
from mrc.jit import kernel
from mrc.trace import PrefixTrace

#: A row chooses among this many waiting conversations, which bounds the work per row.
WAITING_ROOM = 64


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
    waiting = np.full(WAITING_ROOM, -1)
    called = seated = 0
    for row in range(len(opener)):
        # Two at a time drain any backlog, and do not flush the room when many fall due at once.
        stop = seated + 2
        while (
            seated < stop and called < row and by_due[called] < row and rows.due_s[by_due[called]] <= rows.time_s[row]
        ):
            if turns_left[by_due[called]] > 0:
                waiting[seated % WAITING_ROOM] = by_due[called]
                seated += 1
            called += 1
        best_seat, best_misfit = -1, 1 << 62
        for seat in range(WAITING_ROOM):
            last = waiting[seat]
            if last >= 0 and rows.time_s[row] <= rows.overdue_s[last]:
                misfit = abs(rows.context_tokens[last] - rows.wanted_tokens[row])
                if rows.context_tokens[last] < rows.input_tokens[row] and misfit < best_misfit:
                    best_seat, best_misfit = seat, misfit
        if best_seat < 0:
            opener[row], turns_left[row] = row, rows.turns[row] - 1
        else:
            last = waiting[best_seat]
            opener[row], turns_left[row] = opener[last], turns_left[last] - 1
            waiting[best_seat] = -1


def overlay(trace: PrefixTrace, recipe: Recipe) -> pa.Table:
    """The trace's times, lengths and models, with the tenants, conversations and events of the first workload."""
    workload, setting = recipe.workloads[0], setting_of(recipe, 0)._replace(workloads=1)
    if not isinstance(workload, Conversations):
        raise MrcError("sharing can only come from a recipe of conversations, such as chat, agent or rag.")
    real_time_s = trace.numbers("time_s", np.float64)
    time_s = real_time_s - real_time_s[0]
    input_tokens, output_tokens = (trace.numbers(name, np.int64) for name in ("input_tokens", "output_tokens"))
    numbers = np.arange(len(trace))
    dice = setting.dice.numbered(numbers)
    gap_s = workload.gaps_s(dice)
    rows = Rows(
        time_s=time_s,
        input_tokens=input_tokens,
        context_tokens=input_tokens + (output_tokens * (1 - workload.reasoning)).astype(np.int64),
        wanted_tokens=input_tokens - workload.message_tokens.draw_whole(dice, "message"),
        turns=workload.turns.draw_whole(dice, "turns"),
        due_s=time_s + gap_s,
        # In thin traffic a follow-up must be able to wait for a row that fits.
        overdue_s=time_s + 2 * gap_s + WAITING_ROOM * time_s[-1] / len(time_s),
    )
    opener = openers(rows)
    refresh = workload.documents.refresh if workload.documents else 0
    starts_afresh = (opener == numbers) | dice.chance("refresh", refresh) | dice.chance("restart", workload.restart)
    # The row that began the history which each row extends.
    base, order = np.empty_like(opener), np.argsort(opener, kind="stable")
    base[order] = order[latest(starts_afresh[order])]

    population = Population(workload, setting)
    tenant, prompt = population.tenants(dice[opener])
    head = population.head(prompt, dice[base], time_s[base])
    # A first prompt keeps at least one token of its own, however long the system prompt was meant to be.
    cut(head, np.maximum(input_tokens[base] - 1, 0))
    own_tokens = input_tokens - length(head)
    cached_reply_tokens = output_tokens * workload.cache_replies
    lasting_chains = population.chains_used + base
    if workload.reasoning:
        own = [(lasting_chains, own_tokens), (population.chains_used + len(trace) + numbers, cached_reply_tokens)]
    else:
        own = [(lasting_chains, own_tokens + cached_reply_tokens)]

    model, model_names = trace.labels("model")
    requests = Requests(
        time_s=time_s,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        conversation=opener,
        tenant=Labels(tenant, population.tenant_names),
        model=Labels(model.astype(np.int64), pa.array([name or workload.model for name in model_names])),
        request_class=Labels.same(workload.name, len(trace)),
        # Models share nothing, so each but the first has a tree of its own.
        paths=rewrite(Paths.of_columns(head + own), model > 0, 0, setting.dice.named("model").numbered(model)),
        system_tokens=length(head[:2]),
        request=numbers,
    )
    return setting.with_events(requests).table().set_column(0, "time_s", [real_time_s])

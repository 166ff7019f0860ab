"""The stretch of time, and the nodes, models or tenants, that a fall in hits is confined to."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mrc.diagnosis.falls import Fall, Hits, find_fall, measure_fall
from mrc.jit.arrays import Array

_MOST_LABELS, _LEAST_ROWS = 64, 20
#: A row speaks for a restart if it got less than this share of what like rows do.
_MISSED_SHARE = 0.7
#: The fault lies with some labels if they have nearly all of the loss, and not nearly all of the traffic.
_OF_THE_LOSS, _OF_THE_TRAFFIC = 0.85, 0.9

#: By column, the codes of some of its labels.
Scope = dict[str, list[int]]


class Located(NamedTuple):
    is_inside: Array
    #: The rows to compare those with.
    is_outside: Array
    #: The rows of `scope`, at any time.
    is_member: Array
    scope: Scope
    #: Its first row, or 0 if it was always there, and the row after its last.
    span: tuple[int, int]


def locate_fall(hits: Hits, codes: dict[str, Array], *, compares_labels: bool) -> Located | None:
    """`codes` has each row's label, by column. With `compares_labels`, one that is always worse counts too."""
    everything = np.ones(len(hits.got), bool)
    in_time = [fall for is_member in (everything, *_labels(hits, codes)) if (fall := _fall_among(hits, is_member))]
    always = [fall for rows in _labels(hits, codes) if compares_labels and (fall := measure_fall(hits, rows, ~rows))]
    if not (surest := max([*in_time, *always], key=lambda fall: fall.weight, default=None)):
        return None
    is_in_time = any(fall is surest for fall in in_time)
    is_judged = _between(len(everything), surest.start, surest.stop) if is_in_time else everything
    is_inside, is_outside = surest.is_inside, ~is_judged if is_in_time else ~surest.is_inside
    scope, is_member = _sharing_it(hits, codes, is_inside, hits.expected(is_outside) * is_judged, is_judged)
    again = _fall_among(hits, is_member)
    if again and (is_in_time or 2 * again.lost >= surest.lost):
        is_inside, is_outside = again.is_inside, is_member & ~again.is_inside
    elif scope:
        is_inside, is_outside = is_member & is_judged, is_outside if is_in_time else ~is_member
    return Located(is_inside, is_outside, is_member, scope, _span(is_inside, is_member))


def locate_restart(hits: Hits, nodes: Array | None, since_rows: Array) -> Located | None:
    """A restart may cost too few requests to show as a stretch. They are those whose reuse spans one moment.

    `since_rows` has, for each row, the first that came after the oldest data that it reuses.
    """
    everything, places = np.ones(len(hits.got), bool), np.arange(len(hits.got))
    scores, found = _MISSED_SHARE * hits.expected(everything) - hits.got, []
    for is_member in (everything, *_labels(hits, {} if nodes is None else {"node": nodes})):
        own = scores * is_member
        moment = int((np.cumsum(np.bincount(since_rows, own, len(own) + 1))[:-1] - np.cumsum(own) + own).argmax())
        is_inside = is_member & (since_rows <= moment) & (places >= moment) & (hits.allowed > 0)
        if fall := measure_fall(hits, is_inside, is_member & ~is_inside):
            scope = {} if nodes is None or is_member is everything else {"node": [int(nodes[fall.start])]}
            found.append(
                (fall.weight, Located(is_inside, is_member & ~is_inside, is_member, scope, (moment, fall.stop)))
            )
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _labels(hits: Hits, codes: dict[str, Array]) -> Iterator[Array]:
    """The rows of each of the busiest."""
    for column in codes.values():
        for code in np.argsort(-np.bincount(column, hits.allowed))[:_MOST_LABELS]:
            if np.count_nonzero(is_member := column == code) >= _LEAST_ROWS:
                yield is_member


def _fall_among(hits: Hits, is_member: Array) -> Fall | None:
    if not (fall := find_fall(hits.where(is_member))):
        return None
    is_inside = np.zeros(len(is_member), bool)
    is_inside[is_member] = fall.is_inside
    return fall._replace(is_inside=is_inside)


def _between(count: int, start: int, stop: int) -> Array:
    places = np.arange(count)
    return np.asarray((places >= start) & (places < stop))


def _sharing_it(
    hits: Hits, codes: dict[str, Array], is_inside: Array, expected: Array, is_judged: Array
) -> tuple[Scope, Array]:
    """The labels that lose at least half as much as the rows inside, and their rows, unless those are nearly all."""
    depth, scope = 1 - hits.got[is_inside].sum() / max(expected[is_inside].sum(), 1), Scope()
    for name, column in codes.items():
        wanted, got = (np.bincount(column, each) for each in (expected, hits.got * is_judged))
        lost = wanted - got
        is_hit = lost > wanted * depth / 2
        is_few = is_hit.any() and wanted[is_hit].sum() <= _OF_THE_TRAFFIC * wanted.sum()
        is_apart = is_few and measure_fall(hits, is_judged & is_hit[column], is_judged & ~is_hit[column])
        if is_apart and lost[is_hit].sum() >= _OF_THE_LOSS * lost.sum():
            scope[name] = [code for code in np.argsort(-lost).tolist() if is_hit[code]]
    members = {name: np.isin(codes[name], chosen) for name, chosen in scope.items()}
    is_member = min(members.values(), key=np.count_nonzero, default=np.ones(len(is_inside), bool))
    # A tenant's fault is not also its model's, if that model has others who are well.
    return {name: scope[name] for name in scope if _OF_THE_TRAFFIC * members[name].sum() <= is_member.sum()}, is_member


def _span(is_inside: Array, is_member: Array) -> tuple[int, int]:
    """Labels that were never well were so from the start, unless they themselves came late."""
    inside, members = np.flatnonzero(is_inside), np.flatnonzero(is_member)
    is_from_start = inside[0] == members[0] <= 2 * np.diff(members, prepend=members[0]).max()
    return 0 if is_from_start else int(inside[0]), len(is_inside) if inside[-1] == members[-1] else int(inside[-1]) + 1

"""Sets of fleets that differ only in how much they have, so that the richest speaks for the rest."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from mrc.planning.space import NONE, Candidate
from mrc.planning.trials import Ideal

COUNTS = ("nodes", "prefill_nodes")
#: A range of nodes is wide if its ends are further apart than this factor.
_WIDEST = 1.5


@dataclass(frozen=True)
class Box:
    #: With an `ideal`, all that it stands for, the cheapest first. Else one.
    designs: tuple[Candidate, ...]
    #: The counts of nodes and the sizes of tiers that it spans, each from the least.
    axes: dict[str, Sequence[Any]]
    #: For how long its fleets are taken to be paid for, at least.
    duration_s: float
    ideal: Ideal | None = None

    @classmethod
    def of(cls, design: Candidate, counts: dict[str, Sequence[int]], duration_s: float) -> "Box":
        """With every size of its tiers."""
        space, serving = design.space, design.serving
        bought = (name for name, size in design.storage if size != NONE)
        sizes = {name: [size for size in space.sizes_for(serving, name) if size != NONE] for name in bought}
        return cls((design,), {**counts, **sizes}, duration_s)

    @property
    def counts(self) -> dict[str, Sequence[int]]:
        return {name: self.axes[name] for name in COUNTS}

    @property
    def is_single(self) -> bool:
        return all(len(values) == 1 for values in self.axes.values())

    @property
    def spans_counts(self) -> bool:
        return any(len(values) > 1 for values in self.counts.values())

    @property
    def is_wide(self) -> bool:
        return any(_start(values) < len(values) for values in self.counts.values())

    def corner(self, end: int, **others: Any) -> Candidate:
        """The poorest fleet at 0 and the richest at -1, but for the values of `others`."""
        design, values = self.designs[0], {name: values[end] for name, values in self.axes.items()} | others
        storage = tuple((name, values.get(name, size)) for name, size in design.storage)
        return design._replace(nodes=values["nodes"], prefill_nodes=values["prefill_nodes"], storage=storage)

    def fleets(self) -> list[Candidate]:
        return [self.corner(0, **dict(zip(self.axes, values, strict=True))) for values in product(*self.axes.values())]

    def within(self, is_affordable: Callable[[Candidate], bool]) -> "Box":
        """Without the values that are too dear even in its poorest fleet."""

        def affordable(name: str, values: Sequence[Any]) -> Sequence[Any]:
            return values[
                : bisect_left(values, True, 1, key=lambda one: not is_affordable(self.corner(0, **{name: one})))
            ]

        return replace(self, axes={name: affordable(name, values) for name, values in self.axes.items()})

    def halves(self, price: Callable[[Candidate], float]) -> list["Box"]:
        """Cut across what matters most to the price, and so across the busier role before the other."""
        least = price(self.corner(0))

        def spread(name: str) -> float:
            values = self.axes[name]
            return float((price(self.corner(0, **{name: values[-1]})) - least) * (values[0] if name in COUNTS else 1))

        name = max((name for name, values in reversed(self.axes.items()) if len(values) > 1), key=spread)
        return self._cut(name, len(self.axes[name]) // 2)

    def start_and_rest(self) -> list["Box"]:
        """Of a wide box."""
        name = next(name for name in COUNTS if _start(self.axes[name]) < len(self.axes[name]))
        return self._cut(name, _start(self.axes[name]))

    def _cut(self, name: str, at: int) -> list["Box"]:
        return [replace(self, axes=self.axes | {name: part}) for part in (self.axes[name][:at], self.axes[name][at:])]


def _start(counts: Sequence[int]) -> int:
    return bisect_right(counts, max(_WIDEST * counts[0], counts[0] + 1))

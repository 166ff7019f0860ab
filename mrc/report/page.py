"""What a report says, apart from how it is drawn. All of it is plain text; each view escapes it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mrc.report.formats import format_of, plain
from mrc.report.tables import Column, PageTable, in_full

#: For every page that has both.
TWO_COSTS = (
    "Provisioned cost pays for whole nodes, busy or idle. Elastic cost pays for GPUs only while they work, in full "
    "batches."
)


class Headline(NamedTuple):
    label: str
    value: str
    note: str = ""


class Note(NamedTuple):
    title: str
    paragraphs: Sequence[str] = ()
    #: Lines to paste into a shell.
    commands: Sequence[str] = ()


class Section(NamedTuple):
    title: str
    notes: list[Note]
    #: Otherwise it is detail, which the HTML page folds away.
    is_answer: bool = False
    introduction: str = ""


@dataclass(frozen=True)
class Page:
    title: str
    #: One line on what was studied.
    subject: str
    #: The answer, a sentence each.
    answers: list[str]
    tables: list[PageTable]
    #: One line on what the money figures assume.
    basis: str
    #: The few figures that matter most. The terminal has them in its answers and tables.
    headlines: list[Headline] = field(default_factory=list)
    #: What stands over the headlines, where the first answer is too long for a phone or is not the one to act on.
    lead: str = ""
    sections: list[Section] = field(default_factory=list)
    #: Label and share of each bar of the terminal's chart.
    bars: list[tuple[str, float]] = field(default_factory=list)
    bars_title: str = ""
    #: On the terminal, the subject then comes after the answers.
    leads_with_answer: bool = False
    #: Pages on its parts, each shown after it under its own title.
    followers: list["Page"] = field(default_factory=list)

    @property
    def opening(self) -> str:
        return self.lead or next(iter(self.answers), "")

    @property
    def further_answers(self) -> list[str]:
        return [answer for answer in self.answers if answer != self.opening]


def labelled(row: Mapping[str, Any], columns: Iterable[Column]) -> list[Headline]:
    """One for each column that has a value."""
    known = (column for column in map(in_full, columns) if row.get(column[1]) is not None)
    return [Headline(heading, show(row[key])) for heading, key, show in known]


def counted(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def distinct(rows: Iterable[Mapping[str, Any]], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))


def listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def name_of(policy: str, labels: Mapping[str, str]) -> str:
    """What a result with these labels calls a built-in policy."""
    return next((label for label, text in labels.items() if text == policy), policy)


def say_labels(labels: Mapping[str, str]) -> list[str]:
    return [f"Labels: {'; '.join(f'{label} is {text}' for label, text in labels.items())}."] * bool(labels)


def file_stem(title: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", title.lower())[:100].strip("-")


def flatten(document: Mapping[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    """Nested settings as (name, value) lines, without those that are unset."""
    lines = []
    if document.get("ownership"):
        # No figure uses the rental price.
        document = {**document, "gpu_details": document["gpu_details"] | {"usd_per_hour": None}}
    for key, value in document.items():
        name = f"{prefix}{key.removesuffix('_details')}"
        if isinstance(value, dict):
            lines += flatten(value, f"{name}: ")
        elif value not in (None, "", [], ()):
            lines.append((name.replace("_", " "), _setting(key, value)))
    return lines


def _setting(key: str, value: Any) -> str:
    if isinstance(value, int | float) and (key.endswith(("bytes", "ttl_s", "retain_s")) or key.startswith("usd_")):
        return format_of(key)(value)
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return f"{value:,.6g}" if isinstance(value, float) else plain(value)

"""A page on the terminal."""

import re

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mrc.report.formats import percent
from mrc.report.page import Page
from mrc.report.tables import PageTable

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_BAR_WIDTH = 40


def printable(text: str) -> str:
    """Names come from logs, and must not drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def print_page(page: Page) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    subject = Text(printable(page.subject), "dim")
    if not page.leads_with_answer:
        console.print(subject, end="\n\n", soft_wrap=True)
    for answer in page.answers:
        console.print(Text(printable(answer), "bold"), soft_wrap=True)
    if page.leads_with_answer:
        console.print(Text("\n") + subject, soft_wrap=True)
    for table in filter(lambda table: table.rows, page.tables):
        console.print(f"\n{printable(table.title)}")
        drawn = _draw(table)
        # A table wider than the screen is left to wrap there, since a cut figure would mislead.
        needed = console.measure(drawn, options=console.options.update(width=1000)).maximum
        Console(width=max(console.width, needed)).print(drawn)
        if table.note:
            console.print(Text(printable(table.note), "dim"), soft_wrap=True)
    for section in filter(lambda section: section.notes, page.sections):
        console.print(f"\n{printable(section.title)}")
        for note in section.notes:
            console.print(Text(f"\n{printable(note.title)}", "bold"), soft_wrap=True)
            for line in (*note.commands, *note.paragraphs):
                console.print(f"  {printable(line)}", soft_wrap=True)
    if page.bars:
        _print_bars(console, page.bars_title, page.bars)
    console.print(Text(f"\n{printable(page.basis)}", "dim"), soft_wrap=True)
    for follower in page.followers:
        console.print(Text(f"\n{printable(follower.title)}", "bold underline"), soft_wrap=True)
        print_page(follower)


def _draw(table: PageTable) -> Table:
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, heading in enumerate(table.headings):
        drawn.add_column(Text(printable(heading)), justify="left" if position < table.text_columns else "right")
    for row in table.cells:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    return drawn


def _print_bars(console: Console, title: str, bars: list[tuple[str, float]]) -> None:
    console.print(f"\n{printable(title)}")
    mark = "█" if console.encoding.startswith("utf") else "#"
    label_width, longest = max(len(label) for label, _ in bars), max(share for _, share in bars) or 1
    for label, share in bars:
        bar = mark * round(_BAR_WIDTH * share / longest)
        console.print(Text.assemble(f"{printable(label):>{label_width}} ", (bar, "cyan"), f" {percent(share)}"))

"""The flags of every command that reads logs. Each is the field of `mrc.ingest.ReadOptions` with the same name."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

_OPTIONS = (
    click.option("--format", metavar="NAME", help="The inputs' format, from `mrc list formats`.  [default: detected]"),
    click.option("--tokenizer", metavar="NAME", help="A Hugging Face name or folder, for logs that hold text."),
    click.option(
        "--column",
        metavar="FIELD=NAME",
        multiple=True,
        help="Where a field is, such as key=url, size=3 or tenant=metadata.team. May be repeated.",
    ),
    click.option("--source-block-size", type=int, metavar="N", help="Tokens per hash in the log.  [default: detected]"),
    click.option("--ids", metavar="shared|local", help="Whether equal ids in different files are the same block."),
    click.option("--time-unit", metavar="s|ms|us|ns|d", help="The unit of times that are plain numbers."),
    click.option("--date-order", metavar="dmy|mdy", help="How to read dates such as 01/02/2026."),
    click.option("--decimal", metavar=".|,", help="The decimal mark, for numbers such as 1,234."),
    click.option("--skip-bad", is_flag=True, help="Skip and count broken records, where one would stop the run."),
    click.option("--lengths-only", is_flag=True, help="Read times and token counts alone, where prompts are cut."),
    click.option("--max-unpacked", metavar="SIZE", help="Let a compressed input unpack to this much, such as 2TiB."),
    click.option("--isolate", metavar="tenant|conversation", help="Share no cache entries between these."),
    click.option(
        "--public-prefix",
        metavar="system|N",
        help="What stays shared under --isolate: the tools and system prompt, or the first N tokens.",
    ),
    click.option(
        "--concurrency", type=int, metavar="N", help="Run N conversations at once, for logs with no common clock."
    ),
    click.option("--routing-shape", metavar="LAYERSxTOPK", help="Of SGLang's routed experts.  [default: the model's]"),
    click.option(
        "--prompt-tokens", type=int, metavar="N", help="Prefill tokens, in expert routing that has no phases."
    ),
)


def ingest_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command

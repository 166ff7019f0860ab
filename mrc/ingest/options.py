"""How to read inputs. Each field is the command-line flag of the same name."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from mrc.catalog import Model
from mrc.errors import MrcError, unknown_name
from mrc.ingest.fields import ALIASES, SECONDS_PER_UNIT, field_named


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    #: A name in `FORMATS`. By default each file's content decides.
    format: str | None = None
    #: A Hugging Face name or folder, for logs that hold text.
    tokenizer: str | None = None
    #: Where a field is: `"key=url"`, several of those, or a mapping. A number is a column's position, from 1.
    column: str | Iterable[str] | Mapping[str, str] = ()
    #: Tokens per hash in a hashed log. By default the lengths and hash counts decide.
    source_block_size: int | None = None
    #: Whether equal ids in different files are the same block: `shared` or `local`. By default the format decides.
    ids: str | None = None
    time_unit: str | None = None
    #: `dmy` or `mdy`, for dates such as 01/02/2026.
    date_order: str | None = None
    #: `.` or `,`, for numbers such as 1,234.
    decimal: str | None = None
    skip_bad: bool = False
    #: Read times and token counts alone, from a log whose prompts are missing or cut.
    lengths_only: bool = False
    #: The most that one compressed input may unpack to, in place of the default limit.
    max_unpacked: str | int | None = None
    #: A column, such as `tenant`, whose values share no cache entries with one another.
    isolate: str | None = None
    #: What stays shared under `isolate`: `system` for the tools and system prompt, or a number of tokens.
    public_prefix: str | int | None = None
    #: Run this many conversations at once, each starting when another ends.
    concurrency: int | None = None
    #: The layers and top-k of expert routing that does not say them, as `48x8`.
    routing_shape: str | None = None
    #: How many tokens of each sequence are its prompt, in expert routing that does not say.
    prompt_tokens: int | None = None
    #: What --model names, which expert routing is checked against. It has no flag of its own.
    routed_model: Model | None = None

    def __post_init__(self) -> None:
        choices = {
            "ids": ("shared", "local"),
            "time_unit": tuple(SECONDS_PER_UNIT),
            "date_order": ("dmy", "mdy"),
            "decimal": (".", ","),
            "isolate": ("tenant", "conversation"),
        }
        for name, known in choices.items():
            if (value := getattr(self, name)) not in (None, *known):
                raise unknown_name(f"--{name.replace('_', '-')}", str(value), known)
        for name in ("source_block_size", "concurrency", "prompt_tokens"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and 0 < value < 2**31):
                raise MrcError(f"--{name.replace('_', '-')} must be a whole number above zero, not {value!r}.")
        if self.public_prefix is not None and self.isolate is None:
            raise MrcError("--public-prefix says what stays shared under --isolate. Add --isolate tenant.")
        if self.public_prefix not in (None, "system") and not str(self.public_prefix).isdecimal():
            raise MrcError(f"--public-prefix is 'system' or a number of tokens, not {self.public_prefix!r}.")
        object.__setattr__(self, "column", self.columns())
        self.layers_and_top_k()

    def layers_and_top_k(self) -> tuple[int, int] | None:
        if self.routing_shape is None:
            return None
        if not (match := re.fullmatch(r"\s*([1-9]\d{0,3})\s*[xX,]\s*([1-9]\d{0,3})\s*", str(self.routing_shape))):
            raise MrcError(f"--routing-shape is the layers and the top-k, such as 48x8, not {self.routing_shape!r}.")
        return int(match[1]), int(match[2])

    def columns(self) -> dict[str, str]:
        """`column` as a mapping from field to the name that the file gives it."""
        if isinstance(self.column, Mapping):
            pairs = [(field, str(name)) for field, name in self.column.items()]
        else:
            texts = [self.column] if isinstance(self.column, str) else self.column
            items = [item for text in texts for item in (text.split(",") if text.count("=") > 1 else [text])]
            pairs = [(item.partition("=")[0], item.partition("=")[2]) for item in items]
        columns = {}
        for spelled, name in pairs:
            if not name.strip():
                raise MrcError(f"--column {spelled!r} needs the form FIELD=NAME, such as key=url.")
            if (field := field_named(spelled)) is None:
                raise unknown_name("--column field", spelled, ALIASES)
            columns[field] = name.strip()
        return columns

"""How to read inputs."""

from collections.abc import Mapping

from mrc.errors import MrcError, unknown_name
from mrc.ingest.fields import ALIASES, field_named
from mrc.options.reading import ReadingOptions


class ReadOptions(ReadingOptions):
    """The options of `load`. Each is the command-line flag of the same name."""

    def check(self) -> None:
        super().check()
        # Equal columns compare equal, however they were spelled.
        vars(self)["column"] = self.columns() or ()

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

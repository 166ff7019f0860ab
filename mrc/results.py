"""What a study returns. The terminal, JSON and HTML are three views of it."""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import polars as pl

Row = dict[str, Any]


class Result:
    """The document that `--json` prints. Each field is also an attribute, and lists of rows come as Polars frames."""

    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document

    def __getitem__(self, field: str) -> Any:
        return self._document[field]

    def __getattr__(self, field: str) -> Any:
        if field.startswith("_") or field not in self._document:
            raise AttributeError(f"the result has no field {field!r}")
        value = self._document[field]
        return _frame(value) if isinstance(value, list) and field != "warnings" else value

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._document]

    def __repr__(self) -> str:
        return f"Result({', '.join(self._document)})"

    def to_dict(self) -> dict[str, Any]:
        return self._document

    def to_json(self) -> str:
        return json.dumps(self._document, indent=2, allow_nan=False)


def _frame(rows: list[Row]) -> "pl.DataFrame":
    import polars as pl

    return pl.DataFrame(rows, infer_schema_length=None)


def ratio(part: float | None, whole: float | None) -> float | None:
    """None where either is unknown or there is nothing to divide by."""
    return None if part is None or not whole else part / whole

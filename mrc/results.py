"""What a command returns. The terminal, JSON and HTML are views of it, as is a notebook's cell."""

import inspect
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, dataclass_transform

from mrc.warnings import ResultWarning

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa
    from matplotlib.axes import Axes

Row = dict[str, Any]
TypedRow = TypeVar("TypedRow")


class Table(Generic[TypedRow]):
    """The annotation of a field that is given as a list of rows, and read as a Polars frame."""

    if TYPE_CHECKING:

        def __get__(self, result: object, kind: object = None) -> pl.DataFrame: ...
        def __set__(self, result: object, rows: Sequence[TypedRow]) -> None: ...


class LargeTable:
    """The annotation of a field that is given as an Arrow table, read as a Polars frame, and left out of JSON."""

    if TYPE_CHECKING:

        def __get__(self, result: object, kind: object = None) -> pl.DataFrame | None: ...
        def __set__(self, result: object, table: pa.Table | None) -> None: ...


class Shown:
    """What shows itself in a notebook."""

    def plot(self, chart: str | None = None, ax: "Axes | None" = None) -> "Axes":
        """Draw the main chart of its report, or the first with `chart` in its title, on `ax` or a new figure."""
        from mrc.report import notebook

        return notebook.plot(self, chart, ax)

    def _repr_html_(self) -> str:
        from mrc.report import notebook

        return notebook.as_html(self)


@dataclass_transform(kw_only_default=True)
class Result(Shown):
    """The document that `--json` prints. A subclass annotates its fields, and each is an attribute.

    `result["curves"]` is the field as JSON has it. `result.warnings` have their codes, which JSON lists apart.
    """

    def __init__(self, **fields: Any) -> None:
        declared = dict(item for kind in type(self).__mro__ for item in inspect.get_annotations(kind).items())
        if declared and (wrong := declared.keys() ^ fields.keys()):
            raise TypeError(f"{type(self).__name__} lacks or does not declare {', '.join(sorted(wrong))}")
        self._fields = fields
        self._document = {name: value for name, value in fields.items() if declared.get(name) is not LargeTable}
        if "warnings" in fields:
            warnings: list[ResultWarning] = fields["warnings"]
            codes = [warning.code for warning in warnings]
            self._document |= {"warnings": list(map(str, warnings)), "warning_codes": codes}

    def __getitem__(self, field: str) -> Any:
        return self._document[field]

    if not TYPE_CHECKING:

        def __getattr__(self, field):
            if field.startswith("_") or field not in self._fields | self._document:
                raise AttributeError(f"the result has no field {field!r}")
            if field not in self._document:
                return None if self._fields[field] is None else _frame(self._fields[field])
            value = self._fields.get(field, self._document[field])
            return _frame(value) if isinstance(value, list) and not field.startswith("warning") else value

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._fields | self._document]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._fields)})"

    @property
    def tables(self) -> "dict[str, pl.DataFrame]":
        """Every table that has rows, as a Polars frame. One within a field is named as in `over_time.windows`."""
        large = {name: table for name, table in self._fields.items() if name not in self._document}
        found = dict(_tables_in(self._document)) | large
        return {name: _frame(rows) for name, rows in found.items() if rows is not None}

    def changed(self, **fields: Any) -> Self:
        return type(self)(**self._fields | fields)

    @classmethod
    def of(cls, result: "Result", **fields: Any) -> Self:
        """With the fields of `result`, and more or other ones."""
        return cls(**result._fields | fields)

    @classmethod
    def from_dict(cls, document: Row) -> Self:
        fields = dict(document)
        warnings = map(ResultWarning, fields.pop("warning_codes"), fields["warnings"])
        return cls(**fields | {"warnings": list(warnings)})

    def to_dict(self) -> dict[str, Any]:
        return self._document

    def to_json(self) -> str:
        return json.dumps(self._document, indent=2, allow_nan=False)


def _tables_in(document: Row, prefix: str = "") -> Iterator[tuple[str, list[Row]]]:
    for name, value in document.items():
        if isinstance(value, dict):
            yield from _tables_in(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield f"{prefix}{name}", value


def _frame(rows: "list[Row] | pa.Table") -> "pl.DataFrame":
    import polars as pl

    return pl.DataFrame(rows, infer_schema_length=None)


def ratio(part: float | None, whole: float | None) -> float | None:
    """None where either is unknown or there is nothing to divide by."""
    return None if part is None or not whole else part / whole

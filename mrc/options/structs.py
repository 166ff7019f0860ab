"""How an option is declared. Its flag, keyword, TOML key, help and check all follow from that one line."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, dataclass_transform

from mrc.errors import MrcError, unknown_name
from mrc.options.kinds import OBJECT, SWITCH, Kind, texts_of
from mrc.options.tables import with_known_keys

Value = TypeVar("Value")
Group = TypeVar("Group", bound="Options")
REQUIRED = Parameter.empty


class UnknownOptionError(MrcError, TypeError):
    """A keyword that is no option. It is a TypeError too, as for any function."""


@dataclass(eq=False)
class Option(Generic[Value]):
    """An `Option[int]` is read as an int. It may be given as one, as text, or as None for the default."""

    kind: Kind
    help: str
    default: Any = REQUIRED
    #: The keyword, where the field's name adds a unit to it.
    alias: str = ""
    other_flags: tuple[str, ...] = ()
    #: What help says of a default that the trace or the model decides.
    default_text: str = ""
    kw_only: bool = True
    #: On the command line it stands by itself, with no flag.
    is_argument: bool = False

    def __set_name__(self, group: type["Options"], field: str) -> None:
        self.group, self.field, self.keyword = group, field, self.alias or field
        self.flag = f"--{self.keyword.replace('_', '-')}"

    def describe(self) -> str:
        is_plain = self.kind is SWITCH or self.default in (None, REQUIRED, (), "")
        default = self.default_text or ("" if is_plain else ",".join(texts_of(self.default)).removesuffix(".0"))
        return f"{self.help} [default: {default}]" if default else self.help

    def as_flags(self, value: Any) -> list[str]:
        if self.kind is SWITCH:
            return [self.flag] if value else [] if self.default is False else [f"--no-{self.flag[2:]}"]
        if self.kind.bare is not None and (isinstance(value, bool) or value == self.kind.bare):
            return [self.flag] * (value is not False)
        texts = () if self.kind is OBJECT else (self.kind.words or texts_of)(value)
        return [word for text in texts for word in (self.flag, text)]

    if TYPE_CHECKING:

        def __get__(self, options: object, group: object = None) -> Value: ...
        def __set__(self, options: object, value: Value | str | os.PathLike[str] | None) -> None: ...


class ListOption(Option[tuple[Value, ...]]):
    """The annotation of an option that takes one item or several."""

    if TYPE_CHECKING:

        def __set__(self, options: object, value: Iterable[Any] | float | type | os.PathLike[str] | None) -> None: ...


def option(kind: Kind, help: str, **details: Any) -> Any:
    """`details` are the other fields of `Option`. Without a `default`, the option is required."""
    return Option(kind, help, **details)


@dataclass_transform(kw_only_default=True, field_specifiers=(option,))
class Options:
    """A group of options, each checked as it is given. Groups combine by inheritance, and keywords stay flat."""

    #: The heading of its options in help. A subclass inherits it.
    section: ClassVar[str] = "Input and output"
    #: Groups that a command accepts but has little use for. Help leaves them out.
    unlisted: ClassVar[tuple[type["Options"], ...]] = ()
    #: By keyword: the group's own options, then those of its bases in their order.
    declared: ClassVar[dict[str, Option[Any]]]
    _by_any_name: ClassVar[dict[str, Option[Any]]]
    _given: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclass(cls, init=False, frozen=True, kw_only=True)
        cls.declared = {}
        for entry in (entry for base in cls.__mro__ for entry in vars(base).values() if isinstance(entry, Option)):
            cls.declared.setdefault(entry.keyword, entry)
        cls._by_any_name = {entry.field: entry for entry in cls.declared.values()} | cls.declared

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        declared, given = self.declared, {}
        positional = [keyword for keyword, entry in declared.items() if not entry.kw_only]
        if len(arguments) > len(positional) or keywords.keys() & positional[: len(arguments)]:
            raise TypeError(f"only {', '.join(positional) or 'no option'} may be given by position, and only once.")
        for name, value in [*zip(positional, arguments, strict=False), *keywords.items()]:
            if (entry := self._by_any_name.get(name)) is None:
                raise UnknownOptionError(str(unknown_name("option", name, declared)))
            given[entry.keyword] = _lasting(value, entry.kind)
        given = {keyword: value for keyword, value in given.items() if value is not None}
        for keyword, entry in declared.items():
            if keyword not in given and entry.default is REQUIRED:
                raise TypeError(f"the argument {keyword} is missing.")
            vars(self)[entry.field] = entry.kind.read(given[keyword], entry.flag) if keyword in given else entry.default
        vars(self)["_given"] = given
        self.check()

    def check(self) -> None:
        """Refuse options that do not go together. An override calls this one first."""

    @classmethod
    def table_keys(cls) -> dict[str, Option[Any]]:
        """What a TOML table may hold: each option's keyword, or its field with the unit."""
        return {name: entry for name, entry in cls._by_any_name.items() if entry.kind is not OBJECT}

    @classmethod
    def read_table(cls, table: Any, where: str) -> dict[str, Any]:
        """The keys of a TOML table as keywords, each checked so that an error names `where` and the key."""
        known = cls.table_keys()
        keywords = {}
        for key, value in with_known_keys(table, known, where).items():
            if (entry := known[key]).keyword in keywords:
                raise MrcError(f"{where}: {entry.keyword} is given twice.")
            entry.kind.read(value, f"{where}: {key}")
            keywords[entry.keyword] = value
        return keywords

    @property
    def given(self) -> Mapping[str, Any]:
        """What was given, by keyword and as it was written."""
        return self._given

    def changed(self, **keywords: Any) -> Self:
        """A copy with other values. None goes back to the default."""
        return type(self)(**self._given | keywords)

    def part(self, group: type[Group]) -> Group:
        """Those options that `group` has too."""
        wanted, declared = group.declared, self.declared
        return group(**{name: value for name, value in self._given.items() if wanted.get(name) is declared[name]})

    def to_dict(self) -> dict[str, Any]:
        """Every value as it was read, by field."""
        return {entry.field: vars(self)[entry.field] for entry in self.declared.values()}

    def changed_flags(self) -> list[str]:
        """Those of the options that are not at their default."""
        return [entry.flag for entry in self.declared.values() if vars(self)[entry.field] != entry.default]

    def to_arguments(self) -> list[str]:
        """The command line for what was given. An input that is no file stands as TABLE."""
        arguments, flags = [], []
        for keyword, value in self._given.items():
            if (entry := self.declared[keyword]).is_argument:
                words = _input_words(value, entry.kind)
                arguments += words if entry.kind.repeats else [",".join(words)]
            else:
                flags += entry.as_flags(value)
        return arguments + flags


def _input_words(value: Any, kind: Kind) -> list[str]:
    if isinstance(value, Mapping) and kind.has_labels:
        return [f"{label}={word}" for label, part in value.items() for word in _input_words(part, kind)]
    if isinstance(value, list | tuple) and kind.has_labels:
        return [word for part in value for word in _input_words(part, kind)]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return [os.fspath(item) if isinstance(item, str | os.PathLike) else "TABLE" for item in items]


def _lasting(value: Any, kind: Kind) -> Any:
    """A value that can be read again, and a NumPy scalar as Python's own."""
    if isinstance(value, Iterator) or (isinstance(value, Mapping) and kind.is_plain_list):
        return tuple(value)
    if isinstance(value, Mapping) and kind.has_labels:
        return {label: _lasting(part, kind) for label, part in value.items()}
    return value.item() if type(value).__module__ == "numpy" and not value.shape else value

"""Policies as options take them. Classes and labels become text here, so that all that follows handles only text."""

import inspect
import json
import os
import re
import threading
import unicodedata
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple

from mrc.errors import MrcError
from mrc.options.kinds import Kind, listed, text
from mrc.options.structs import Option

#: How a policy's text names a class: by its name, and by the number that this process knows it under.
CLASS = r"<class \w+(?: \d+)?>"
#: Between a label and its policy. No policy holds it, since a path has no = and a parameter has a name.
LABELS = ":="
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_ITEM = re.compile(rf"\s*(?:({_QUOTED}\s*|[^,]*){LABELS})?((?:\{{[^{{}}]*\}}|[^,])*),")

_classes: list[type] = []
_numbering = threading.Lock()


class Listed(NamedTuple):
    label: str | None
    text: str


def variant(policy: type | str | os.PathLike[str], /, *parts: type | str | os.PathLike[str], **parameters: Any) -> str:
    """A policy with parameters, inside parts: `variant(Mine, "second-sight", share=0.3)`.

    The policy and each part may be a class, a name or a file, and a part may be a `variant` too. In a shootout, a list
    of values makes a grid. The text that it returns holds good in this process.
    """
    settings = [f":{key}={_setting(key, value)}" for key, value in parameters.items() if value is not None]
    return "+".join([_text_of(policy) + "".join(settings), *map(_text_of, parts)])


def _setting(key: str, value: Any) -> str:
    if isinstance(value, list | tuple | range) and value:
        return "{" + ",".join(_setting(key, item) for item in value) + "}"
    # NumPy's bool is no Number, and `--help` must not import NumPy.
    if isinstance(value, Number) or type(value).__name__ == "bool":
        return str(value).lower().replace("e+", "e")
    if isinstance(value, str) and not re.search("[:+,]", value):
        return value
    raise MrcError(f"the parameter {key} must be a number, a truth value, or text without : + or a comma: {value!r}.")


def _text_of(policy: Any) -> str:
    if isinstance(policy, str | os.PathLike):
        return str(os.fspath(policy))
    if not inspect.isclass(policy):
        given = f"an instance of {type(policy).__name__}" if hasattr(policy, "traits") else repr(policy)
        raise MrcError(f"a policy is a name such as lru, a file, or a class with @policy, not {given}.")
    if "traits" not in vars(policy):
        raise MrcError(f"the class {policy.__name__} is no policy. Put @policy, from mrc.policies, above it.")
    with _numbering:
        if policy not in _classes:
            _classes.append(policy)
    name = re.sub(r"\W", "_", policy.__name__)
    return f"<class {name} {_classes.index(policy)}>"


def class_named(name: str) -> type | None:
    """None unless `name` is of the form CLASS."""
    if not re.fullmatch(CLASS, name):
        return None
    for cls in list(_classes):
        if _text_of(cls) == name:
            return cls
    raise MrcError(f"{name} stands for a class that was given in Python. Save it in a file, and give that file's path.")


def with_class_names(policy: str, form: str = "{}") -> str:
    """As results show it."""
    return re.sub(CLASS, lambda match: form.format(match[0].rstrip(">").split()[1]), policy)


def split_policies(entries: Iterable[str]) -> list[Listed]:
    """Each entry holds policies between commas, outside braces. A KEY=VALUE item belongs to the policy before it."""
    found: list[Listed] = []
    for match in (match for entry in entries for match in _ITEM.finditer(f"{entry},")):
        label, item = match[1], match[2].strip()
        if label is None and found and re.match(r"[\w-]+=", item):
            found[-1] = found[-1]._replace(text=f"{found[-1].text}:{item}")
        else:
            found.append(Listed(None if label is None else _read_label(label.strip()), item))
    return found


def _read_label(written: str) -> str:
    try:
        label: str = json.loads(written, strict=False) if re.fullmatch(_QUOTED, written) else written
    except ValueError as error:
        raise MrcError(f"the label {written} is in quotes, so write each backslash in it twice.") from error
    if not label.strip() or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in label):
        raise MrcError(f"a label must be one line of visible text, not {label!r}.")
    return label


def _labelled(label: Any, policy: Any) -> str:
    if not isinstance(label, str):
        raise MrcError(f"a label must be text, not {label!r}.")
    policy = _text_of(policy)
    if len(split_policies([policy])) > 1 or LABELS in policy:
        raise MrcError(f"the label {label!r} must stand for one policy, not {policy!r}.")
    is_plain = re.fullmatch(r'[^\s,"{}]([^,"{}]*[^\s,"{}])?', label)
    return f"{label if is_plain else json.dumps(label, ensure_ascii=False)}{LABELS}{policy}"


def _has_labels(value: Any) -> bool:
    """Any other mapping gives its keys, as an iterable does."""
    return isinstance(value, Mapping) and any(isinstance(item, str | os.PathLike | type) for item in value.values())


def _entries(value: Any) -> list[Any]:
    is_one = isinstance(value, str | Mapping) or not isinstance(value, Iterable) or hasattr(value, "traits")
    return [value] if is_one else list(value)


def policy_texts(value: Any) -> tuple[str, ...]:
    """From one policy, a dict by label, or a list of either."""
    texts: list[str] = []
    for entry in _entries(value):
        if _has_labels(entry):
            texts += [_labelled(label, policy) for label, policy in entry.items()]
        else:
            texts += map(_text_of, entry if isinstance(entry, Mapping) else [entry])
    return tuple(texts)


def _with_grids(value: Any, name: str) -> tuple[str | Mapping[str, Any], ...]:
    """A table with a `name` is a grid, and stays a table."""
    found: list[str | Mapping[str, Any]] = []
    for entry in _entries(value):
        if not isinstance(entry, Mapping) or (_has_labels(entry) and "name" not in entry):
            found += policy_texts([entry])
        else:
            found.append({**entry, "name": _text_of(entry["name"])} if isinstance(entry.get("name"), type) else entry)
    if not found:
        raise MrcError(f"{name} is an empty list. Give at least one.")
    return tuple(found)


def _one(value: Any, name: str) -> str:
    policy: str = _text_of(value) if isinstance(value, type) or hasattr(value, "traits") else ""
    if _has_labels(value) or LABELS in (policy := policy or text().read(value, name)):
        raise MrcError(f"{name} is one policy here, and takes no label. Labels are for analyze and shootout.")
    return policy


def _by_name_or_file(value: Any, name: str) -> tuple[str, ...]:
    texts = policy_texts(value)
    if any(re.search(f"{CLASS}|{LABELS}", policy) for policy in texts):
        raise MrcError(
            f"a plan gives its fleets as command lines, so {name} takes no class or label here. Give a policy's name "
            "or the path of its file. `simulate` takes a class."
        )
    return tuple(listed().read(texts if isinstance(value, Mapping) else value, name))


def _words(entries: Iterable[str | Mapping[str, Any]]) -> list[str]:
    """No command line can name a class, so one stands as `<class Mine>`, which is refused if it is run."""
    return [with_class_names(each if isinstance(each, str) else _as_text(each), "<class {}>") for each in entries]


def _as_text(grid: Mapping[str, Any]) -> str:
    values = {key: value if isinstance(value, list | tuple | range) else [value] for key, value in grid.items()}
    del values["name"]
    return str(grid["name"]) + "".join(f":{key}={{{','.join(map(str, values[key]))}}}" for key in values)


POLICY = Kind(_one, "NAME", words=lambda value: _words([_one(value, "")]))
POLICIES = Kind(
    lambda value, _: policy_texts(value), "NAMES", repeats=True, words=lambda value: _words(policy_texts(value))
)
POLICY_GRIDS = Kind(_with_grids, "NAMES", repeats=True, words=lambda value: _words(_with_grids(value, "")))
POLICY_NAMES = Kind(_by_name_or_file, "NAMES", repeats=True, words=policy_texts)


class PolicyOption(Option[str]):
    """The annotation of an option that takes one policy."""

    if TYPE_CHECKING:

        def __set__(self, options: object, value: type | str | os.PathLike[str] | None) -> None: ...

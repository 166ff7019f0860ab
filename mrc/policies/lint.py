"""The faults in a user's hooks for which Numba names no line, found in the source."""

import ast
import re
from collections.abc import Iterator
from types import FunctionType

from mrc.policies.sources import definition

_RETURNING_HOOKS = ("evict", "admit", "surplus", "prefetch")
_CONTAINERS = ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp, ast.JoinedStr
_MAKERS = re.compile(r"(list|dict|set|sorted|str)$|.*\.(zeros|ones|empty|full|array|arange|copy|argsort|sort)(_like)?$")


def find_fault(functions: list[FunctionType], report: str) -> tuple[str, int, str] | None:
    """The file, the line and the cause that best explain `report`, which is what Numba said."""
    nodes = [(each.__code__.co_filename, node) for each in functions if (node := definition(each.__code__))]
    for search in (_bad_fields, _suspects, _misused_keys):
        for file, node in nodes:
            if (node.name == "create") == (search is _bad_fields) and (found := next(search(node, report), None)):
                return file, *found
    return None


def _bad_fields(create: ast.FunctionDef, report: str) -> Iterator[tuple[int, str]]:
    if "cannot hold a field" in report:
        cause = "every field must be an array, a number, or a queue or heap from `setup`; not a list, dict or object"
        yield create.body[-1].lineno, cause


def _suspects(hook: ast.FunctionDef, report: str) -> Iterator[tuple[int, str]]:
    undefined = re.search(r"name '(\w+)' is not defined", report)
    absent = re.search(r"module '[\w.]+' has no attribute '(\w+)'", report)
    allocates = "NRT required" in report or "Only accept returning of array" in report
    for node in (node for statement in hook.body for node in ast.walk(statement)):
        if undefined and isinstance(node, ast.Name) and node.id == undefined[1]:
            yield node.lineno, undefined[0]
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and f".{node.attr} = " in report:
            yield node.lineno, f"the field {node.attr!r} cannot change. Keep the value in an array of one element"
        elif absent and isinstance(node, ast.Attribute) and node.attr == absent[1]:
            yield node.lineno, absent[0]
        elif allocates and isinstance(node, ast.expr) and _allocates(node):
            yield node.lineno, "a hook cannot make lists or arrays. Make them in `create`"
    has_none = re.search(r"\b(none|Optional|OptionalType)\b", report)
    if has_none and hook.name in _RETURNING_HOOKS and _can_fall_through(hook.body):
        yield hook.body[-1].lineno, f"{hook.name} must return a value on every path"


def _misused_keys(hook: ast.FunctionDef, report: str) -> Iterator[tuple[int, str]]:
    is_no_key = re.search(r"getitem\(array\(uint\d+, 1d, C\), (float|bool|none)", report) and "store.py" in report
    if is_no_key and hook.name in _RETURNING_HOOKS and hook.name != "admit":
        yield hook.lineno, f"{hook.name} must return a whole number: a key, or NONE"


def _allocates(node: ast.expr) -> bool:
    return isinstance(node, _CONTAINERS) or (isinstance(node, ast.Call) and bool(_MAKERS.match(ast.unparse(node.func))))


def _can_fall_through(body: list[ast.stmt]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return _can_fall_through(last.body) or _can_fall_through(last.orelse)
    if isinstance(last, ast.While):
        return not isinstance(last.test, ast.Constant)
    return not (isinstance(last, ast.Raise) or (isinstance(last, ast.Return) and last.value is not None))

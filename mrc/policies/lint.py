"""The faults in a user's hooks for which Numba names no line, found in the source."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

_RETURNING_HOOKS = ("evict", "admit", "surplus", "prefetch")
_CONTAINERS = ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp, ast.JoinedStr
_MAKERS = re.compile(r"(list|dict|set|sorted|str)$|.*\.(zeros|ones|empty|full|array|arange|copy|argsort|sort)(_like)?$")


def find_fault(file: str, report: str) -> tuple[int, str] | None:
    """The line and the cause that best explain `report`, which is what Numba said."""
    tree = ast.parse(Path(file).read_bytes())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    hooks = [function for function in functions if function.name != "create"]
    if "cannot hold a field" in report:
        cause = "every field must be an array, a number, or a queue or heap from `setup`; not a list, dict or object"
        return next(((function.body[-1].lineno, cause) for function in functions if function not in hooks), None)
    return next(_suspects(hooks, report), None)


def _suspects(hooks: list[ast.FunctionDef], report: str) -> Iterator[tuple[int, str]]:
    undefined = re.search(r"name '(\w+)' is not defined", report)
    allocates = "NRT required" in report or "Only accept returning of array" in report
    for node in (node for hook in hooks for node in ast.walk(hook)):
        if undefined and isinstance(node, ast.Name) and node.id == undefined[1]:
            yield node.lineno, undefined[0]
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and f".{node.attr} = " in report:
            yield node.lineno, f"the field {node.attr!r} cannot change. Keep the value in an array of one element"
        elif allocates and isinstance(node, ast.expr) and _allocates(node):
            yield node.lineno, "a hook cannot make lists or arrays. Make them in `create`"
    returning = [hook for hook in hooks if hook.name in _RETURNING_HOOKS]
    for hook in returning:
        if re.search(r"\b(none|Optional|OptionalType)\b", report) and _can_fall_through(hook.body):
            yield hook.body[-1].lineno, f"{hook.name} must return a value on every path"
    if re.search(r"getitem\(array\(uint\d+, 1d, C\), (float|bool|none)", report) and "store.py" in report:
        for hook in (hook for hook in returning if hook.name != "admit"):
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

"""Work that Numba repeats or does in vain while it compiles, done once or left out."""

import functools
import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numba.core import event
from numba.core.base import BaseContext
from numba.core.lowering import Lower
from numba.core.targetconfig import ConfigStack
from numba.core.types.functions import BaseFunction

_resolve_call, _delete_variable, _broadcast = BaseFunction.get_call_type, Lower.delvar, event.broadcast
_resolved: dict[tuple[Any, ...], Any] = {}


def _resolve_call_once(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
    """Numba tries every overload of an operator, each time that it meets one."""
    flags = ConfigStack.top_or_none()
    key = function, context, tuple(arguments), tuple(keywords.items()), flags and (flags.nrt, flags.boundscheck)
    if key not in _resolved:
        signature: Any = _resolve_call(function, context, arguments, keywords)
        _resolved[key] = signature, function._impl_keys[signature.args]
    signature, implementation = _resolved[key]
    function._impl_keys[signature.args] = implementation
    return signature


def _delete_counted_variable(lowering: Any, name: str) -> None:
    """Where no references are counted, there is nothing to release."""
    if lowering.context.enable_nrt:
        _delete_variable(lowering, name)


def _broadcast_unless_of_llvm(happening: Any) -> None:
    """The timer of each compile under way would hear of every call to LLVM."""
    if happening.kind != "numba:llvm_lock":
        _broadcast(happening)


_SHORTCUTS = [
    (BaseFunction, "get_call_type", _resolve_call_once),
    (BaseContext, "get_abi_sizeof", functools.cache(BaseContext.get_abi_sizeof)),
    (Lower, "delvar", _delete_counted_variable),
    (event, "broadcast", _broadcast_unless_of_llvm),
]


@contextmanager
def compiling_quickly() -> Iterator[None]:
    """For use under Numba's compiler lock, so that nobody else's code is compiled meanwhile."""
    with ExitStack() as undo:
        for owner, name, shortcut in _SHORTCUTS:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, shortcut)
        # Numba makes millions of objects that stay alive, and the garbage collector would go through them many times.
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        yield

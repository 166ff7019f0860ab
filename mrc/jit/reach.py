"""The key of a compiled kernel: a digest of all that its machine code depends on.

Numba's own cache checks only the file that defines a kernel, and so misses an edit to a helper or constant elsewhere.
This follows names through the loaded bytecode instead. Paths, times, comments and line numbers play no part.
"""

import enum
import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.registry import cpu_target

from mrc.jit.structs import StructType, methods_of

_LIBRARIES = {"numba", "numpy", *sys.stdlib_module_names}
_SETTINGS = "BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT"
_WITHOUT_EFFECT = "folder", "frozen", "reach"
_GENERATORS = sorted(path for path in Path(__file__).parent.glob("[a-z]*.py") if path.stem not in _WITHOUT_EFFECT)
_GENERATORS_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _GENERATORS))).hexdigest()

_first_seen: dict[Any, str] = {}


def kernel_key(function: Any, signature: tuple[Any, ...], options: dict[str, Any]) -> str | None:
    """None if a constant has changed while this process ran: Numba may then hold helpers compiled with either value."""
    reach = _Reach()
    parts = [reach.describe((function, signature)), repr(options), *reach.follow()]
    if any(_first_seen.setdefault(met, text) != text for met, text in reach.bodies.items()):
        return None
    parts += [_GENERATORS_DIGEST, sys.version, numba.__version__, llvmlite.__version__, np.__version__]
    parts += [repr(getattr(numba.config, setting)) for setting in _SETTINGS]
    parts += cpu_target.target_context.codegen().magic_tuple()
    # A user may extend Numba in ways that no name leads to, such as `@overload`.
    seen: set[str] = set()
    sources = [source for met in reach.met for source in sources_in_reach(met.__module__, seen)]
    return hashlib.sha256(repr(parts).encode() + b"".join(sources)).hexdigest()[:32]


def describe_struct(cls: Any) -> list[str]:
    """Its fields, its methods, and all that they lead to."""
    reach = _Reach()
    return [reach.describe((cls, methods_of(cls))), *reach.follow()]


class _Reach:
    """The functions and classes that some values lead to. A method counts once any of the code has its name."""

    def __init__(self) -> None:
        self.met: dict[Any, None] = {}
        self.bodies: dict[Any, str] = {}
        self._names: set[str] = set()

    def follow(self) -> list[str]:
        """Describe all that has been met, and all that this leads to."""
        while True:
            count = len(self.met), len(self._names)
            texts = [self._class(met) if inspect.isclass(met) else self._function(met) for met in list(self.met)]
            if count == (len(self.met), len(self._names)):
                return texts

    def _class(self, cls: Any) -> str:
        methods = [(name, method) for name, method in methods_of(cls).items() if name in self._names]
        members = [(member.name, member.value) for member in cls] if issubclass(cls, enum.Enum) else None
        return self.describe([getattr(cls, "_fields", None), getattr(cls, "_field_defaults", None), methods, members])

    def _function(self, function: Any) -> str:
        if function not in self.bodies:
            digest, names = read_code(function.__code__)
            self._names.update(names)
            used = {name: function.__globals__[name] for name in names if name in function.__globals__}
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
            values = [used, cells, function.__defaults__, function.__kwdefaults__, vars(function)]
            self.bodies[function] = digest + self.describe(values, names)
        return self.bodies[function]

    def describe(self, value: Any, attributes: tuple[str, ...] = (), within: tuple[Any, ...] = ()) -> str:
        """A constant in full, a function or class by name, and a module by those of `attributes` that it has."""
        if isinstance(value, StructType):
            return self.describe((value.cls, value.members))
        if isinstance(value, numba.types.BaseTuple):
            return self.describe((getattr(value, "instance_class", None), tuple(value)))
        if isinstance(value, tuple | list | dict):
            items = value.items() if isinstance(value, dict) else value
            return (
                f"{self.describe(type(value))}({','.join(self.describe(item, attributes, within) for item in items)})"
            )
        if isinstance(value, np.ndarray):
            return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        if inspect.ismodule(value):
            # Modules may import each other.
            if is_library(value.__name__) or value in within:
                return value.__name__
            found = {name: getattr(value, name, None) for name in attributes}
            return self.describe(found, attributes, (*within, value))
        if isinstance(value, numba.core.dispatcher.Dispatcher):
            return self.describe((value.py_func, value.targetoptions))
        if inspect.isfunction(value) or inspect.isclass(value):
            if not is_library(value.__module__):
                self.met[value] = None
            return f"{value.__module__}.{value.__qualname__}"
        return repr(value)


def is_ours(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] == "mrc"


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def read_code(code: CodeType) -> tuple[str, tuple[str, ...]]:
    """A digest of some code and the code nested in it, and the names of the globals and attributes that they use."""
    nested = [read_code(constant) for constant in code.co_consts if inspect.iscode(constant)]
    constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
    arguments = code.co_varnames, code.co_argcount, code.co_kwonlyargcount
    text = repr((code.co_code, code.co_exceptiontable, code.co_names, arguments, constants, nested))
    return hashlib.sha256(text.encode()).hexdigest(), sum((names for _, names in nested), code.co_names)


def sources_in_reach(module_name: str, seen: set[str]) -> Iterator[bytes]:
    """The source of a user's module, the constants it holds, and the same for the user's modules it draws on."""
    module = sys.modules.get(module_name)
    source = getattr(module, "__file__", None)
    if module_name in seen or not source or module_name.partition(".")[0] in {"mrc", *_LIBRARIES}:
        return
    seen.add(module_name)
    yield Path(source).read_bytes()
    for name, value in vars(module).items():
        if inspect.ismodule(value):
            yield from sources_in_reach(value.__name__, seen)
        elif inspect.isfunction(value) or inspect.isclass(value):
            yield from sources_in_reach(value.__module__, seen)
        elif isinstance(value, int | float | tuple | np.ndarray | np.number):
            yield name.encode() + (value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())

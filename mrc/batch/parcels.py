"""A policy class with all that it uses, packed for another process, and a digest of that."""

import hashlib
import inspect
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple, get_type_hints

import cloudpickle
from msgspec import Meta

from mrc.digests import file_digest
from mrc.errors import MrcError
from mrc.jit.reach import is_library, is_ours, read_code
from mrc.options.policies import variant
from mrc.policies import sources

_packing, _unpacking = threading.Lock(), threading.Lock()


class Parcel(NamedTuple):
    #: It changes with the code and with every value that the code names, but not with the code's place.
    digest: str
    content: bytes


def pack(cls: Any) -> Parcel:
    # Annotations in quotes name globals that no code uses, and that would stay behind.
    packed = cls, get_type_hints(cls.create, include_extras=True)
    try:
        with _packing:
            digester, packer = _Digester(cls), _Packer(cls)
            # In this order, since the first pickling of an instance leaves a note on its class.
            packer.dump(packed)
            digester.dump(packed)
    except Exception as error:
        raise MrcError(
            f"the class {cls.__name__} cannot be sent to the process that runs a shootout's cells: {error}. Make that "
            "value in `create`, or use `analyze`."
        ) from error
    content = pickle.dumps((packer.output.getvalue(), {file: sources.source_of(file) for file in packer.files}))
    return Parcel(hashlib.sha256(digester.output.getvalue()).hexdigest(), content)


def unpack(parcel: Parcel) -> str:
    """The text that names the class in this process."""
    with _unpacking:
        return _unpacked(parcel.content)


@cache
def _unpacked(content: bytes) -> str:
    packed, texts = pickle.loads(content)
    cls, cls.create.__func__.__annotations__ = pickle.loads(packed)
    sources.received.update({file: text for file, text in texts.items() if sources.source_of(file) != text})
    return variant(cls)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """The user's code goes as it is in memory, since a module's file may have changed or be absent over there."""

    def __init__(self, cls: type) -> None:
        self.output, self._home = io.BytesIO(), cls.__module__
        self.files: dict[str, None] = {}
        super().__init__(self.output)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # cloudpickle would drop the name of its file, by which errors are placed.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, Meta):
            return partial(Meta, **dict(value.__rich_repr__())), ()
        if inspect.ismodule(value) and self._is_users(value):
            return ModuleType, (value.__name__,), {key: item for key, item in vars(value).items() if key[:2] != "__"}
        if not (inspect.isclass(value) or inspect.isfunction(value)):
            return super().reducer_override(value)
        with self._by_value(sys.modules.get(value.__module__)):
            reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return reduced
        if inspect.isfunction(value):
            if value.__module__ == self._home or sources.is_users(value.__code__.co_filename):
                self.files[value.__code__.co_filename] = None
        elif len(reduced) > 2:
            # Without its tracking id a class is unpacked as a new one, and not over one that is there already.
            make, (*arguments, _tracking_id, extra), *state = reduced
            return make, (*arguments, None, extra), *state
        return reduced

    def _is_users(self, module: ModuleType) -> bool:
        file = vars(module).get("__file__")
        if is_library(module.__name__) or is_ours(module.__name__):
            return False
        return module.__name__ == self._home or (bool(file) and sources.is_users(str(file)) and str(file)[-3:] == ".py")

    @contextmanager
    def _by_value(self, module: ModuleType | None) -> Iterator[None]:
        if (
            module is None
            or not self._is_users(module)
            or module.__name__ in cloudpickle.list_registry_pickle_by_value()
        ):
            yield
            return
        cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            cloudpickle.unregister_pickle_by_value(module)


class _Digester(_Packer):
    """Writes the same bytes for the same code and values, in any process. They cannot be read back."""

    def persistent_id(self, value: Any) -> int | None:
        """A number stands in, because pickle writes equal texts differently when they are one object."""
        if isinstance(value, CodeType):
            value = read_code(value)[0]
        elif type(value) in (set, frozenset) and all(type(item) is str for item in value):
            value = repr((type(value), sorted(value)))
        return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()) if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        if isinstance(name, str) and not is_library(name) and not is_ours(name):
            module = sys.modules.get(name)
            # An installed package goes by name, and may have been upgraded.
            if module and not self._is_users(module) and vars(module).get("__file__"):
                with suppress(MrcError):
                    self.output.write(file_digest(Path(vars(module)["__file__"])).encode())
        return reduced

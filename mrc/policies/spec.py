"""A policy as the user names it: `s3fifo:small=0.2+second-sight`."""

import inspect
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple, get_type_hints

import msgspec

from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.jit.frozen import users_functions
from mrc.options.policies import CLASS, class_named, policy_texts, split_policies, with_class_names
from mrc.options.tables import checked
from mrc.policies.contract import Policy
from mrc.policies.pools import HybridPool
from mrc.policies.registry import PARTS, POLICIES, find_class
from mrc.policies.setup import Setup
from mrc.policies.sources import at_definition, blame, fault
from mrc.policies.workload import ObjectWorkload, PrefixWorkload, Workload

#: The offline bound. It is computed, not replayed, so it has no class.
OPT = "opt"
_RESERVED = {OPT, *POLICIES, *PARTS}
# A file's path may hold a + or a colon, so a built-in name before a + is tried first.
_BUILT_IN = "|".join(map(re.escape, POLICIES | PARTS))
_LAYER = re.compile(rf"({CLASS}|(?i:{_BUILT_IN})(?=\+)|[^=]*?\.py(?=$|[:+])|[^:+]+)((?::[^:+]*)*)(?:\+(?=.)|$)")


class Layer(NamedTuple):
    name: str
    cls: Any
    #: Those that were given.
    parameters: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        return parameter_defaults(self.cls) | self.parameters


@dataclass(frozen=True)
class PolicySpec:
    #: What results and messages call it. In one list of policies, no two have the same.
    text: str
    #: The policy, then the parts around it from the inside out. Empty for `opt`.
    layers: tuple[Layer, ...]
    #: What `parse` reads it from. It differs from `text` where that is a label or names a class.
    written: str = ""
    has_label: bool = False

    @classmethod
    def parse(cls, text: str) -> "PolicySpec":
        matches, shown = list(_LAYER.finditer(text)), with_class_names(text)
        if not matches or "".join(match[0] for match in matches) != text:
            raise MrcError(f"{shown!r} is not a policy. Write NAME[:KEY=VALUE...][+PART...], such as s3fifo:small=0.2.")
        if matches[0][1].lower() == OPT:
            if text.lower() != OPT:
                raise MrcError(f"{shown!r}: opt is a bound, and takes no parameters or parts.")
            return cls(OPT, (), OPT)
        layers = tuple(_read_layer(match[1], match[2].split(":")[1:]) for match in matches)
        if _is_part(layers[0].cls):
            layers = (_read_layer("lru", []), *layers)
        for layer in layers[1:]:
            if not _is_part(layer.cls):
                raise MrcError(
                    f"{shown!r}: {layer.name} is a policy, and only parts can follow a +. See `mrc list parts`."
                )
        return cls(shown, layers, text)

    def labelled(self, label: str | None) -> "PolicySpec":
        if label is None:
            return self
        if (posed := _built_in_named(label)) and posed != self._settings:
            raise MrcError(
                f"the label {label!r} is the name of a built-in policy, and stands for {self.text}. Choose another."
            )
        return replace(self, text=label, has_label=True)

    @property
    def _settings(self) -> list[tuple[Any, dict[str, Any]]]:
        return [(layer.cls, layer.settings) for layer in self.layers] or [(OPT, {})]

    @property
    def is_bound(self) -> bool:
        """Whether it is `opt`."""
        return not self.layers

    @property
    def is_plain_lru(self) -> bool:
        return [layer.name for layer in self.layers] == ["lru"]

    @property
    def is_offline(self) -> bool:
        return self.is_bound or any(layer.cls.traits.offline for layer in self.layers)

    @property
    def needs_placement(self) -> bool:
        """Whether it reads steps that it has not served, and so must know which of them reach its cache."""
        return self.is_offline or any(layer.cls.traits.preload for layer in self.layers)

    @property
    def is_engine(self) -> bool:
        return any(layer.cls.traits.engine for layer in self.layers)

    @property
    def sees_ends(self) -> bool:
        return any(layer.cls.traits.sees_ends for layer in self.layers)

    @property
    def has_pool(self) -> bool:
        """Whether the engine's own manager for windows and state is modelled. It takes no parts."""
        return len(self.layers) == 1 and self.layers[0].cls.traits.pool is not None

    @property
    def reach(self) -> int:
        """How far from an accessed key it may prefetch."""
        reaches = (layer.cls.traits.reach(**layer.settings) for layer in self.layers if layer.cls.traits.reach)
        return int(sum(reaches))

    @property
    def prefetches(self) -> bool:
        return bool(self.reach) or any(layer.cls.traits.prefetches for layer in self.layers)

    @property
    def user_functions(self) -> list[FunctionType]:
        """The user's `create`, hooks and helpers, for each layer that is not built in."""
        classes = [cls for _, cls, _ in self.layers if not cls.__module__.startswith("mrc.")]
        found = [
            each for cls in classes for each in (getattr(cls.create, "__func__", cls.create), *users_functions(cls))
        ]
        return list(filter(inspect.isfunction, found))

    @property
    def user_files(self) -> list[str]:
        """Where those stand, as their code has it. A notebook's cell has such a name too."""
        return list(dict.fromkeys(function.__code__.co_filename for function in self.user_functions))

    def with_part(self, text: str) -> "PolicySpec":
        """The same policy under the same name, inside one more part."""
        name, *settings = text.split(":")
        return replace(self, layers=(*self.layers, _read_layer(name, settings))) if self.layers else self

    def retaining(self, retain_s: float | None) -> "PolicySpec":
        """As under `--retain`. LRU keeps that promise as it is: what it evicts is the oldest."""
        return self if retain_s is None or self.is_plain_lru else self.with_part(f"retain:for_s={retain_s}")

    def check(self, workload: Workload) -> None:
        """Refuse a trace that it cannot run on."""
        if self.reach and not (isinstance(workload, ObjectWorkload) and workload.has_integer_keys):
            raise self.refusal("it prefetches neighbouring keys, which takes an object trace with integer keys")
        for name, cls, _ in self.layers:
            if workload.kind not in cls.traits.kinds:
                raise self.refusal(
                    f"{name} needs a trace of kind {cls.traits.kinds[0]}, and this one is {workload.kind}"
                )
            if cls.traits.needs_times and workload.time_us is None:
                raise self.refusal(f"{name} needs times, and the trace has none. Give --rate")
            if cls.traits.overrules and (self.is_engine or self.layers[0].cls.traits.is_final):
                raise self.refusal(f"{name} overrules evictions, and an engine makes those by its own rules")
            if (cls.traits.preload or self.prefetches) and self.is_offline:
                raise self.refusal("an offline policy knows the next use only of keys that were asked for")

    def create(self, setup: Setup) -> Policy:
        made: list[Policy] = []
        for position, (_, cls, parameters) in enumerate(self.layers, 1):
            capacity = setup.capacity
            for outer in self.layers[position:]:
                capacity -= (
                    int(capacity * outer.cls.traits.reserve(**outer.settings)) if outer.cls.traits.reserve else 0
                )
            try:
                made = [cls.create(replace(setup, capacity=max(1, capacity)), *made, **parameters)]
            except MrcError as error:
                raise self.refusal(str(error)) from error
            except Exception as error:
                if cls.__module__.startswith("mrc."):
                    raise
                # The call itself failed, as on a missing argument.
                if error.__traceback__ and error.__traceback__.tb_next is None:
                    raise fault(at_definition(cls.create.__code__, str(error))) from None
                raise fault(blame(error, self.user_files)) from error
            if not hasattr(made[0], "traits"):
                raise fault(at_definition(cls.create.__code__, f"the create method must return a {cls.__name__}."))
        return made[0]

    def make_pool(self, workload: PrefixWorkload) -> HybridPool:
        try:
            return self.layers[0].cls.traits.pool(workload, **self.layers[0].settings)  # type: ignore[no-any-return]
        except MrcError as error:
            raise self.refusal(str(error)) from error

    def preloaded(self, setup: Setup) -> tuple[Array, Array] | None:
        """The keys and sizes to load in place of the warm-up, if a part asks for that."""
        loads = (layer.cls.traits.preload(setup, **layer.settings) for layer in self.layers if layer.cls.traits.preload)
        return next(loads, None)

    def refusal(self, reason: str) -> MrcError:
        return MrcError(f"the policy {self.text!r} cannot run: {reason.rstrip('.')}.")


def parse_policies(policies: Any) -> list[PolicySpec]:
    """Read whatever `analyze` takes as its policies."""
    if not (listed := split_policies(policy_texts(policies))):
        raise MrcError("give at least one policy.")
    return list(
        by_name(
            (spec.text, spec) for spec in (PolicySpec.parse(text).labelled(label) for label, text in listed)
        ).values()
    )


def by_name(policies: Iterable[tuple[str, PolicySpec]]) -> dict[str, PolicySpec]:
    """One that is listed twice counts once."""
    found: dict[str, PolicySpec] = {}
    for name, policy in policies:
        if found.setdefault(name, policy).written != policy.written:
            raise MrcError(
                f"two different policies are both called {name!r}. Give each a label of its own, as in "
                'policy={"old": ..., "new": ...} or --policy old:=...,new:=...'
            )
    return found


def describe_labels(policies: Iterable[PolicySpec]) -> dict[str, str]:
    """What each label stands for. The baselines read `lru` and `opt`, however they were written."""
    labelled = (policy for policy in policies if policy.has_label)
    return {policy.text: "lru" if policy.is_plain_lru else with_class_names(policy.written) for policy in labelled}


def with_layers_renamed(text: str, rename: Callable[[str], str]) -> str:
    return _LAYER.sub(lambda match: rename(match[1]) + match[0][len(match[1]) :], text)


def _built_in_named(label: str) -> list[tuple[Any, dict[str, Any]]] | None:
    """What a reader would take the label for. No file is loaded to find that out."""
    text = label.strip()
    if all(match[1].lower() in _RESERVED for match in _LAYER.finditer(text)):
        with suppress(MrcError):
            return PolicySpec.parse(text)._settings
    return None


def parameter_defaults(cls: Any) -> dict[str, Any]:
    """The parameters that a name may carry. Those without a default are None."""
    listed = list(inspect.signature(cls.create).parameters.values())[1 + _is_part(cls) :]
    return {item.name: None if item.default is item.empty else item.default for item in listed}


def _is_part(cls: Any) -> bool:
    return "inner" in cls._fields


def _read_layer(name: str, settings: list[str]) -> Layer:
    if (own := class_named(name)) and own.__name__ in _RESERVED:
        raise MrcError(f"the class {own.__name__} would pass for the built-in policy of that name. Rename it.")
    cls = own or find_class(name)
    name = with_class_names(name) if own or name.endswith(".py") else name.lower()
    given = {key: value.strip() for key, _, value in (setting.partition("=") for setting in settings)}
    if bare := [key for key, value in given.items() if not value]:
        raise MrcError(f"{name}: write {bare[0]}=VALUE.")
    read = msgspec.structs.asdict(checked(given, _parameters_struct(cls), f"the policy {name}"))
    parameters = {key: value for key, value in read.items() if value is not msgspec.UNSET}
    return Layer(name, cls, parameters)


@cache
def _parameters_struct(cls: Any) -> type[msgspec.Struct]:
    try:
        types = get_type_hints(cls.create, include_extras=True)
    except NameError as error:
        raise MrcError(f"an annotation of {cls.__name__}.create must be a global: {error}.") from error
    fields = [(key, types.get(key, type(default)), msgspec.UNSET) for key, default in parameter_defaults(cls).items()]
    return msgspec.defstruct(cls.__name__, fields, rename=str.lower)

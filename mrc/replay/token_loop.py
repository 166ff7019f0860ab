"""A trace of what a model's layers read, fitted to a model and a node."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from mrc.catalog import Catalog, Model
from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.options.counting import DEFAULT_CONTEXT_TOKENS
from mrc.options.serving import NodeOptions
from mrc.policies.workload import ObjectWorkload
from mrc.pricing.node import Node
from mrc.pricing.step_time import StepTime
from mrc.replay.scoring import Rules
from mrc.trace import ObjectTrace
from mrc.trace.columns import same_label, starts_run
from mrc.trace.routing import KEYS_PER_LAYER
from mrc.warnings import ResultWarning


@dataclass(frozen=True)
class TokenLoop:
    #: With sizes, if anything gives them.
    trace: ObjectTrace
    #: Its model means nothing unless `model` is set.
    node: Node
    model: Model | None
    context_tokens: int
    warnings: tuple[ResultWarning, ...] = ()

    @cached_property
    def is_expert(self) -> Array:
        return _is_class(self.trace, "expert")

    @cached_property
    def holds_weights(self) -> bool:
        """Whether the cache is of experts or dense layers, and not of KV."""
        return bool(self.is_expert.any() or self.streams_dense)

    @cached_property
    def streams_dense(self) -> bool:
        return bool(_is_class(self.trace, "weight").any())

    @cached_property
    def layers(self) -> Array:
        """Each row's layer, numbered from 0."""
        return np.asarray(np.unique(self.trace.numbers("layer", np.int64), return_inverse=True)[1])

    @cached_property
    def model_share(self) -> float:
        """How much of the model the traced layers are. Blocks of KV are sized to stand for all layers."""
        if not (self.model and self.holds_weights):
            return 1.0
        whole = self.model.experts.layers if self.model.experts else self.model.layers
        return min(1.0, (int(self.layers.max()) + 1) / whole)

    def per_layer(self, values: Array) -> Array:
        """The largest of each layer's values."""
        largest = np.zeros(self.layers.max() + 1, np.int64)
        np.maximum.at(largest, self.layers, values)
        return largest

    @cached_property
    def embedding_bytes(self) -> int:
        return self.model.embedding_bytes if self.model else 0

    @cached_property
    def dense_layer_bytes(self) -> Array | None:
        """Per traced layer, the weights that every token uses."""
        if self.trace.has("dense_bytes"):
            return self.per_layer(self.trace.numbers("dense_bytes", np.int64))
        if self.model is None:
            return None
        count = int(self.layers.max()) + 1
        return np.full(count, round((self.model.dense_bytes - self.embedding_bytes) * self.model_share / count))

    @property
    def resident_bytes(self) -> int:
        """The weights that stay in GPU memory beside a cache of weights."""
        dense = 0 if self.streams_dense or self.dense_layer_bytes is None else int(self.dense_layer_bytes.sum())
        return dense + round(self.embedding_bytes * self.model_share)

    def kv_bytes(self, batch: int) -> int:
        if self.model is None:
            return 0
        return batch * (
            self.context_tokens * self.node.resident_kv_bytes_per_token + self.model.fixed_bytes_per_sequence
        )

    def budget_bytes(self, batch: int) -> int:
        """The GPU memory that is left for a cache of weights. Negative if there is none."""
        return self.node.usable_memory_bytes - self.resident_bytes - self.kv_bytes(batch)

    def step_compute_s(self, workload: ObjectWorkload) -> Array:
        """What each step takes once its objects are in GPU memory: an even share of its pass."""
        passes, node, share = workload.passes, self.node, self.model_share if self.model else None
        assert passes is not None
        tokens, of_step = passes.tokens.astype(np.float64), workload.steps.per_step(passes.of_row)
        read_bytes = np.bincount(passes.of_row, workload.trace.numbers("size_bytes", np.float64)).astype(float)
        timing = StepTime.of_layers(node, int(self.layers.max()) + 1, share)
        if self.holds_weights:
            timing = timing.with_weights_read(node, read_bytes + self.resident_bytes)
            context = tokens * self.context_tokens
        else:
            timing, context = timing.with_context_in_bytes(node), read_bytes
        pass_s = np.where(
            passes.is_decode, timing.decode_s(context / np.maximum(tokens, 1), tokens), timing.prefill_s(tokens)
        )
        return np.asarray((pass_s / np.bincount(of_step))[of_step])

    def describe(self) -> dict[str, Any]:
        described = self.node.describe() | {"context_tokens": self.context_tokens if self.holds_weights else None}
        unknown = ("model", "model_source", "weight_bits", "kv_bits", "kv_bytes_per_token")
        return described if self.model else described | dict.fromkeys(unknown)


def fit_loop(trace: ObjectTrace, catalog: Catalog, options: NodeOptions, rules: Rules) -> TokenLoop:
    """Sizes in the trace override the catalog's, unless they came from the catalog."""
    named = _named_model(trace, catalog)
    node = Node.choose(catalog, options.changed(model=named.name) if named and not options.model else options)
    model = node.model if named or options.model else None
    loop = TokenLoop(trace, node, model, rules.context_tokens or DEFAULT_CONTEXT_TOKENS)
    if loop.holds_weights and options.kv_tokens:
        raise MrcError(f"--kv-tokens sizes a cache of KV, and {trace.origin} is of weights. Give --context-tokens.")
    if loop.holds_weights and not options.gpus:
        loop = replace(loop, node=replace(node, gpu_count=1))
    warnings: list[ResultWarning] = []
    if named and options.model and named.name != node.model.name:
        text = f"The trace is of {named.name}, and is timed and priced as {node.model.name}."
        warnings.append(ResultWarning("model-differs", text))
    if model and loop.is_expert.any():
        _check_against(loop, model)
    if loop.holds_weights:
        loop = _with_sizes(loop, named, options, rules, warnings)
    if rules.stream_dense:
        loop = _with_dense_rows(loop)
    if model is None:
        text = (
            "The trace names no model of the catalog, so a step's time is only that of reading its bytes. Give --model."
        )
        warnings.append(ResultWarning("no-model", text))
    elif loop.model_share < 1:
        text = (
            f"The trace has only {int(loop.layers.max()) + 1} of the layers of {model.name}. Bytes, times and dollars "
            "per token are for those alone."
        )
        warnings.append(ResultWarning("some-layers-only", text))
    return replace(loop, warnings=tuple(warnings))


def _is_class(trace: ObjectTrace, name: str) -> Array:
    codes, names = trace.labels("class")
    return np.asarray(np.array([label == name for label in names])[codes])


def _named_model(trace: ObjectTrace, catalog: Catalog) -> Model | None:
    """A file's name may go on with its tuning or quantization."""
    names = [name for name in trace.labels("model")[1] if name]
    if len({name.lower() for name in names}) > 1:
        raise MrcError(
            f"{trace.origin} is of several models, whose layers and experts are not the same: {', '.join(names[:3])}."
        )
    plain = names[0].rpartition("/")[2].lower().removeprefix("meta-") if names else ""
    fitting = [name for name in catalog.models if re.match(rf"{re.escape(name)}($|[-_]|\.\D)(?!.*\db\b)", plain)]
    return catalog.models[max(fitting, key=len)] if fitting else None


def _check_against(loop: TokenLoop, model: Model) -> None:
    trace = loop.trace
    if not model.experts:
        raise MrcError(f"{trace.origin} holds expert routing, and {model.name} has no experts.")
    layers = trace.numbers("layer", np.int64)[loop.is_expert]
    if layers.max() >= model.layers:
        raise MrcError(
            f"{trace.origin} has the wrong shape: it reaches layer {layers.max()}, and {model.name} has layers 0 to "
            f"{model.layers - 1}."
        )
    if (most := highest_expert_id(loop)) is not None and most >= model.experts.count:
        raise MrcError(
            f"{trace.origin}: the expert id {most} is out of range: {model.name} has the experts 0 to "
            f"{model.experts.count - 1}."
        )


def highest_expert_id(loop: TokenLoop) -> int | None:
    """None where the keys were not made of layers and ids."""
    if loop.trace.table["key"].type != pa.int64() or not loop.is_expert.any() or not loop.trace.has("step_tokens"):
        return None
    layers, ids = np.divmod(loop.trace.numbers("key", np.int64)[loop.is_expert], KEYS_PER_LAYER)
    return int(ids.max()) if np.array_equal(layers, loop.trace.numbers("layer", np.int64)[loop.is_expert]) else None


def _with_sizes(
    loop: TokenLoop, named: Model | None, options: NodeOptions, rules: Rules, warnings: list[ResultWarning]
) -> TokenLoop:
    trace, model = loop.trace, loop.model
    if model is None or (_is_class(trace, "kv").any() and not trace.has("size_bytes")):
        if options.weight_bits is not None and model is None:
            raise MrcError(f"--weight-bits needs to know the model of {trace.origin}. Give --model.")
        return loop
    sizes_bytes = trace.numbers("size_bytes", np.int64)[loop.is_expert]
    is_catalogs = trace.provenance.format == "synth" or (
        named is not None and len(sizes_bytes) > 0 and bool((sizes_bytes == named.expert_bytes).all())
    )
    if not trace.has("size_bytes") and rules.object_size_bytes is not None:
        sizes_bytes = np.array([rules.object_size_bytes])
    elif not trace.has("size_bytes") or (is_catalogs and options.weight_bits is not None):
        stale = [name for name in ("size_bytes", "dense_bytes") if trace.has(name)]
        bare = replace(loop, trace=replace(trace, table=trace.table.drop_columns(stale)))
        assert bare.dense_layer_bytes is not None
        sizes = np.where(loop.is_expert, model.expert_bytes, bare.dense_layer_bytes[loop.layers])
        return replace(loop, trace=replace(trace, table=bare.trace.table.append_column("size_bytes", [sizes])))
    elif options.weight_bits is not None:
        text = "The trace has measured sizes, which --weight-bits does not change. It sets only the others."
        warnings.append(ResultWarning("measured-sizes-kept", text))
    if options.weight_bits is None and len(sizes_bytes) and (sizes_bytes != model.expert_bytes).any():
        # What the trace does not size is taken to be quantized as its experts are.
        bits = round(float(sizes_bytes.mean()) * 8 / model.expert_parameters, 2) or model.weight_bits
        model = msgspec.structs.replace(model, weight_bits=bits)
    return replace(loop, model=model, node=replace(loop.node, model=model))


def _with_dense_rows(loop: TokenLoop) -> TokenLoop:
    """Each step first reads the dense weights of its layer, as one object."""
    trace = loop.trace
    if loop.streams_dense:
        return loop
    if not loop.holds_weights or not trace.has("step") or trace.table["key"].type != pa.int64():
        raise MrcError(f"--stream-dense is for expert routing, with steps and integer keys, and {trace.origin} is not.")
    if loop.dense_layer_bytes is None or not trace.has("size_bytes"):
        raise MrcError(
            f"--stream-dense needs the sizes of the experts and dense layers of {trace.origin}. Give --model."
        )
    firsts = np.flatnonzero(starts_run(trace.numbers("step", np.int64)))
    added, layers = trace.table.take(firsts), loop.layers[firsts]
    columns = {
        "key": pa.array(trace.numbers("key", np.int64).max() + 1 + layers),
        "size_bytes": pa.array(loop.dense_layer_bytes[layers]),
        "class": same_label("weight", len(firsts)),
    }
    for name, values in columns.items():
        added = added.set_column(added.column_names.index(name), trace.table.field(name), values)
    order = np.argsort(np.concatenate([firsts, np.arange(len(trace))]), kind="stable")
    return replace(loop, trace=replace(trace, table=pa.concat_tables([added, trace.table]).take(order)))

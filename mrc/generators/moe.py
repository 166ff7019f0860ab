"""Expert routing. Each token takes the top-k of popularity + topic + noise, as a router does of its logits."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.generators.dice import Dice, Floats, Ints
from mrc.generators.keys import SHARE, TOKENS, Number, flag, impossible, key
from mrc.generators.token_loop import CORRELATION, COUNT, SPREAD, TokenLoop, carry_over, dice_grid, normal
from mrc.generators.workload import Setting
from mrc.trace.routing import DENSE_ID, MOST_LAYERS, Routing, same_label

_MOST_PROMPT_TOKENS = 1 << 15


@dataclass(frozen=True, kw_only=True)
class Moe(TokenLoop):
    batch: int = key(Number(1, 4096, whole=True), "sequences that decode side by side", 1)
    prompt_tokens: int = key(TOKENS, "tokens of each sequence's prefill, which come first", 0)
    top_k: int | None = key(COUNT, "experts that a token takes in each layer; without it, the model's", None)
    weight_bits: float | None = key(Number(0.5, 64), "bits per weight; without it, the model's", None)
    dense: bool = key(flag, "also read each layer's dense weights, as a model without experts always does", False)
    skew: float = key(SPREAD, "how far experts differ in popularity", 0.7)
    skew_spread: float = key(SHARE, "how far that skew differs between layers, as a share of it", 0.55)
    stickiness: float = key(CORRELATION, "correlation of a token's preferences with those of the token before", 0.17)
    layer_correlation: float = key(
        CORRELATION, "correlation of a token's preferences between neighbouring layers", 0.94
    )
    topics: int = key(COUNT, "topics, each with its own favourite experts", 64)
    topic_tokens: float = key(Number(1, 10**9), "mean length of a burst of one topic", 280.0)
    topic_pull: float = key(SPREAD, "how far a topic moves the popularity", 0.19)

    def check(self, where: str) -> None:
        experts = self.model.experts
        if self.top_k and not experts:
            raise MrcError(f"{where}.top_k: {self.model.name} has no experts.")
        if experts and self.top_k and self.top_k > experts.count:
            raise impossible(f"{where}.top_k", self.top_k, f"at most the experts of {self.model.name}", experts.count)
        if self.prompt_tokens * self.batch > _MOST_PROMPT_TOKENS:
            rule = f"at most {_MOST_PROMPT_TOKENS:,} over the batch"
            raise impossible(f"{where}.prompt_tokens", self.prompt_tokens, rule, _MOST_PROMPT_TOKENS // self.batch)
        if self.model.layers > MOST_LAYERS or (experts and experts.count > DENSE_ID):
            raise MrcError(f"{where}.model: {self.model.name} has more layers or experts than a trace can number.")

    def tables(self, setting: Setting, tokens: float) -> Iterator[pa.Table]:
        batch = max(1, round(self.batch * setting.scale.users))
        prompt = round(self.prompt_tokens * setting.scale.context)
        router, first_step = _Router(self, setting.dice, batch), 0
        if prompt:
            choices = np.concatenate([router.choose(part) for part in self.stretches(0, prompt, router.draws)])
            prefills = [Routing.of_array(choices[:, sequence], prompt) for sequence in range(batch)]
            yield self._table(Routing.in_turn(prefills), 0)
            first_step = batch * choices.shape[2]
        for numbers in self.stretches(prompt, prompt + tokens, router.draws):
            choices = router.choose(numbers)
            flat = Routing.of_array(choices.reshape(-1, *choices.shape[2:]))
            by_token = flat.passes // batch, np.repeat(numbers, batch), flat.is_decode
            yield self._table(Routing(*by_token, flat.tokens, flat.layers, flat.experts), first_step)
            first_step += len(numbers) * choices.shape[2]

    def _table(self, routing: Routing, first_step: int) -> pa.Table:
        model, layers = self.model, int(routing.layers.max()) + 1
        dense_bytes = (
            (model.dense_parameters - model.embedding_parameters) * (self.weight_bits or model.weight_bits) / 8
        )
        expert_bytes = model.expert_parameters * self.weight_bits / 8 if self.weight_bits else model.expert_bytes
        table = routing.table(dense_bytes=np.full(layers, round(dense_bytes / layers)))
        is_dense = table["key"].to_numpy() & DENSE_ID == DENSE_ID
        sizes_bytes = np.where(is_dense, round(dense_bytes / layers), round(expert_bytes))
        table = table.set_column(0, "step", [table["step"].to_numpy() + first_step])
        table = table.append_column("model", same_label(model.short_name, len(table)))
        names = table.column_names
        return table.append_column("size_bytes", [sizes_bytes]).select([*names[:2], "size_bytes", *names[2:]])


class _Router:
    """Experts are lined up so that the same place in neighbouring layers is correlated, and then given shuffled ids."""

    def __init__(self, workload: Moe, dice: Dice, batch: int) -> None:
        self._workload, self._dice, self._batch, experts = workload, dice, batch, workload.model.experts
        self._layers, self._count = (experts.layers, experts.count) if experts else (workload.model.layers, 1)
        self._top_k = (workload.top_k or experts.top_k) if experts else 0
        self._each = dice_grid(dice.named("experts"), self._layers, self._count)
        by_layer = 2 * dice_grid(dice.named("layers"), self._layers, 1).uniform("skew") - 1
        self._popularity = workload.skew * (1 + workload.skew_spread * by_layer) * normal(self._each, "popularity")
        self._ids = np.argsort(self._each.uniform("id"))
        self._bursts = np.zeros(batch, np.int64)
        self._noise: Floats | None = None
        self.draws = batch * self._layers * self._count

    def choose(self, numbers: Ints) -> Ints:
        """For the next tokens of all sequences, shaped (tokens, sequences, layers, choices)."""
        workload, shape = self._workload, (len(numbers), self._batch, self._layers)
        chosen = [np.full((*shape, 1), DENSE_ID)] if workload.dense or not self._top_k else []
        if self._top_k:
            places = np.argsort(-self._logits(numbers), kind="stable")[..., : self._top_k]
            chosen.append(self._ids[np.arange(self._layers)[:, None], places])
        return np.concatenate(chosen, axis=-1)

    def _logits(self, numbers: Ints) -> Floats:
        workload, sequences = self._workload, dice_grid(self._dice.named("sequences"), self._batch)
        tokens = sequences.numbered(numbers[:, None])
        bursts = self._bursts + np.cumsum(tokens.uniform("burst") * workload.topic_tokens < 1, axis=0)
        topics = (sequences.numbered(bursts).uniform("topic") * workload.topics).astype(np.int64)
        present, which = np.unique(topics, return_inverse=True)
        pulls = workload.topic_pull * normal(self._each.numbered(present[:, None, None]), "topic")
        places = np.arange(self._layers * self._count).reshape(self._layers, self._count)
        noise = normal(tokens[..., None, None].numbered(places), "noise")
        carry_over(np.moveaxis(noise, 2, 0), workload.layer_correlation, None)
        carry_over(noise, workload.stickiness, self._noise)
        self._bursts, self._noise = bursts[-1], noise[-1]
        return np.asarray(self._popularity + pulls[which.reshape(topics.shape)] + noise)

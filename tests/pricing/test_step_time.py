"""The time of an iteration, against its twin and by what must hold for any constants."""

import random

import msgspec
import pytest

from mrc.catalog import Catalog, Model
from mrc.options.serving import ENGINES
from mrc.pricing.node import Node
from mrc.pricing.step_time import StepTime, attention_pairs
from tests.naive.step_time import Batch, Machine

CATALOG = Catalog()
WINDOW_TOKENS = 1024


def random_shape(draw):
    layers = draw.randint(2, 6)
    shape = {"layers": layers, "hidden": draw.choice([1024, 8192]), "ffn": draw.choice([2048, 32768])}
    shape |= {"heads": 16, "kv_heads": draw.choice([2, 16]), "head_dim": 128, "vocabulary": 32000}
    shape |= {"weight_bits": draw.choice([4, 8, 16]), "kv_bits": draw.choice([8, 16])}
    shape |= {"window_layers": draw.randrange(layers), "window_tokens": WINDOW_TOKENS}
    experts = {"layers": draw.randint(1, layers), "count": 64, "top_k": draw.choice([1, 8]), "width": 2048}
    return shape | ({"experts": experts} if draw.random() < 0.6 else {})


def random_batch(draw):
    """Windows are timed exactly where all contexts are within them, or all beyond."""
    least = draw.choice([1, WINDOW_TOKENS])
    chunks = [(least + draw.randrange(500), draw.randint(1, 500)) for _ in range(draw.choice([0, 0, 1, 4]))]
    return Batch(chunks, [least + draw.randrange(1000) for _ in range(draw.choice([not chunks, 3, 300]))])


def timed(timing, batch, others=()):
    pairs = sum(attention_pairs(*chunk) for chunk in batch.chunks)
    decoding, tokens = zip(
        *((len(one.contexts), Batch(one.chunks, []).tokens(0)) for one in (batch, *others)), strict=True
    )
    return timing.rank_s(
        decoding[0], len(batch.chunks), tokens[0], pairs, sum(batch.contexts), sum(decoding), sum(tokens)
    )


def random_node(draw, shape):
    gpus = draw.choice([1, 2, 8, 16, 32])
    divisors = [count for count in (1, 2, 8, 16) if count <= gpus]
    layout = {
        "attention_ranks": draw.choice(divisors),
        "expert_groups": draw.choice(divisors) if "experts" in shape else 1,
    }
    model, gpu = msgspec.convert(shape | {"name": "drawn"}, Model), CATALOG.gpu(draw.choice(sorted(CATALOG.gpus)))
    engine = msgspec.structs.replace(CATALOG.engines[draw.choice(ENGINES)], compute_scale=draw.uniform(0.8, 2))
    return Node(model, gpu, gpus, engine.name, **layout, engines=(engine,))


def test_an_iteration_takes_what_its_layers_do_one_by_one():
    for seed in range(300):
        draw = random.Random(seed)
        shape = random_shape(draw)
        node, draft_tokens = random_node(draw, shape), draw.choice([0, 0, 3])
        batches = [random_batch(draw) for _ in range(node.attention_ranks)]
        twin = Machine(shape, node.gpu, node.engine_details, node.gpu_count, node.attention_ranks, node.expert_groups)
        expected_s = twin.iteration_s(batches[0], sum(one.tokens(draft_tokens) for one in batches), draft_tokens)
        found_s = timed(StepTime.modelled(node, draft_tokens=draft_tokens), batches[0], batches[1:])
        assert found_s == pytest.approx(expected_s, rel=1e-9), seed


def test_a_chunk_takes_at_least_the_time_that_it_is_priced_at_and_never_less_in_a_larger_batch():
    for seed in range(200):
        draw = random.Random(seed)
        timing, chunk = (
            StepTime.modelled(random_node(draw, random_shape(draw))),
            (draw.randrange(9000), draw.randint(1, 9000)),
        )
        alone_s = timed(timing, Batch([chunk], []))
        assert (
            timing.marginal_s(chunk[1], attention_pairs(*chunk), 0) < alone_s <= timed(timing, Batch([chunk], [50]))
        ), seed


def test_a_step_reads_the_experts_that_tokens_drawn_by_lot_touch():
    draw, model = random.Random(0), CATALOG.model("deepseek-v3")
    timing = StepTime.modelled(Node(model, CATALOG.gpu("h200"), 8))
    reading = StepTime(experts_s=1.0, unpicked_share=timing.unpicked_share)
    for tokens in (1, 8, 64):
        picks = ({expert for _ in range(tokens) for expert in draw.sample(range(256), 8)} for _ in range(200))
        assert reading.decode_s(0, tokens) == pytest.approx(sum(map(len, picks)) / 200 / 256, rel=0.02)


def test_attention_ranks_read_a_latent_once_where_tensor_parallel_gpus_each_do():
    model, gpu = CATALOG.model("deepseek-v3"), CATALOG.gpu("h200")
    nodes = Node(model, gpu, 8), Node(model, gpu, 8, attention_ranks=8, expert_groups=8)
    parallel, ranked = (StepTime.modelled(node) for node in nodes)
    assert parallel.decode_s(1000, 1) < ranked.decode_s(1000, 1)
    assert parallel.decode_s(60_000, 128) > 2 * ranked.decode_s(60_000, 128)

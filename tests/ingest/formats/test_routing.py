"""Expert routing from arrays, engine responses and rows."""

import base64
import io
import json
import random

import numpy as np
import pytest

import mrc
from mrc import MrcError
from mrc.catalog import Catalog
from mrc.trace.passes import find_passes
from tests.ingest.logs import column, jsonl, read, warned

MIXTRAL = Catalog().model("mixtral-8x7b")


def routing(tokens=6, layers=32, top_k=2, seed=0):
    return np.argsort(np.random.default_rng(seed).random((tokens, layers, 8)))[..., :top_k]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def vllm(array, prompt, **fields):
    choice = {"text": "", "routed_experts": base64.b64encode(npy(array.astype(np.uint8))).decode()}
    usage = {"prompt_tokens": prompt, "completion_tokens": len(array) - prompt + 1}
    return {"object": "text_completion", "choices": [choice], "usage": usage} | fields


def sglang(array, prompt):
    counts = {"prompt_tokens": prompt, "completion_tokens": len(array) - prompt + 1}
    return {"text": "", "meta_info": counts | {"routed_experts": base64.b64encode(array.astype("<i4")).decode()}}


def rows(array, **fields):
    return [
        {"token_idx": token, "layer": layer, "topk_ids": array[token, layer].tolist()} | fields
        for token, layer in np.ndindex(array.shape[:2])
    ]


def steps(trace):
    """Each step's phase, tokens and (layer, id) pairs."""
    found = {}
    for row in trace.table.to_pylist():
        found.setdefault(row["step"], (row["phase"], row["step_tokens"], []))[2].append(divmod(row["key"], 1 << 16))
    return list(found.values())


def expected_steps(array, prompt=0):
    passes = [("prefill", array[:prompt])] * (prompt > 0) + [("decode", token[None]) for token in array[prompt:]]
    return [
        (phase, len(tokens), [(layer, expert) for expert in tokens[:, layer].ravel().tolist()])
        for phase, tokens in passes
        for layer in range(array.shape[1])
    ]


@pytest.mark.parametrize("prompt", [1, 4])
def test_every_format_gives_a_step_per_layer_of_a_prefill_or_of_a_token(write, prompt):
    array = routing()
    shuffled = random.Random(0).sample(rows(array), 6 * 32)
    listed = {
        "choices": [{"routed_experts": array[prompt:].tolist()}],
        "prompt_routed_experts": array[:prompt].tolist(),
    }
    as_csv = "".join(f'{row["token_idx"]},{row["layer"]},"{row["topk_ids"]}"\n' for row in rows(array))
    for name, data, options in [
        ("npy", npy(array), {"prompt_tokens": prompt}),
        ("npy", npy(np.asfortranarray(array.astype(">u2"))), {"prompt_tokens": prompt}),
        ("routed-experts", json.dumps(vllm(array, prompt), indent=2), {}),
        ("routed-experts", jsonl([{"custom_id": "a", "response": {"body": vllm(array, prompt)}}]), {}),
        ("routed-experts", jsonl([listed]), {}),
        ("routed-experts", jsonl([sglang(array, prompt)]), {"routed_model": MIXTRAL}),
        ("routed-experts", json.dumps([sglang(array, prompt)]), {"routing_shape": "32x2"}),
        ("topk", jsonl([{"type": "meta", "top_k": 2}, *shuffled]), {"prompt_tokens": prompt}),
        ("topk", "token_idx,layer,topk_ids\n" + as_csv, {"prompt_tokens": prompt}),
    ]:
        trace = read(write(data), **options)
        assert (trace.provenance.format, trace.provenance.warnings) == (name, ())
        assert steps(trace) == expected_steps(array, prompt)


def test_requests_follow_one_another_and_a_response_may_skip_its_first_tokens(write):
    first, second = routing(), routing(seed=1)
    late = vllm(second[2:], 1, routed_experts_prompt_start=2) | {"usage": {"prompt_tokens": 3, "completion_tokens": 4}}
    trace = read(write(jsonl([vllm(first, 3), {"choices": [{"routed_experts": None}]}, late])))
    assert steps(trace) == expected_steps(first, 3) + expected_steps(second[2:], 1)
    assert column(trace, "position")[-1] == 5 and warned(trace, "without routed_experts, skipped: 1")


def test_rows_of_several_prompts_or_of_a_batch(write):
    first, second = routing(3, 2), routing(3, 2, seed=1)
    in_turn = expected_steps(first) + expected_steps(second)
    assert steps(read(write(jsonl(rows(first) + rows(second))))) == in_turn
    assert steps(read(write(jsonl(rows(first, req_id="b") + rows(second, req_id="a"))))) == in_turn
    pairs = zip(rows(first, req_id="b"), rows(second, req_id="a"), strict=True)
    batched = [("decode", 2, one[2] + other[2]) for one, other in zip(in_turn[:6], in_turn[6:], strict=True)]
    assert steps(read(write(jsonl([row for pair in pairs for row in pair])))) == batched
    numbered = [row | {"step": row["token_idx"]} for row in rows(first, req_id="b") + rows(second, req_id="a")]
    assert steps(read(write(jsonl(numbered)))) == batched


def test_a_log_of_one_layer_has_a_pass_per_token(write):
    passes = find_passes(read(write(jsonl(rows(routing(5, 1), req_id="r")))))
    assert passes.tokens.tolist() == [1] * 5


def test_dense_layers_that_an_engine_fills_with_zeros_are_left_out(write):
    array = routing(3, 4)
    array[:, 0] = 0
    trace = read(write(npy(array)))
    assert set(column(trace, "layer")) == {1, 2, 3} and warned(trace, "all zeros")


def test_an_engines_warm_up_is_named_with_the_option_that_leaves_it_unscored(write):
    array = np.concatenate([np.repeat(routing(1, 3), 40, axis=0), routing(20, 3, seed=1)])
    assert warned(read(write(npy(array))), "40 of its 60 tokens are in long runs of identical expert choices")
    assert warned(read(write(jsonl(rows(array)))), "--warmup 120")
    assert not read(write(npy(routing(2000, 1)))).provenance.warnings


ROUTES = "turn,phase,step,layer,slot,expert\n0,1,0,0,0,3\n0,1,0,1,0,3\n"


@pytest.mark.parametrize(
    ("data", "has_model", "cause"),
    [
        (npy(routing()[0]), False, r"wrong shape: \(32, 2\), where routing is \(tokens, layers, top-k\)"),
        (npy(routing(40).transpose(1, 0, 2)), True, "wrong shape.*mixtral-8x7b has 32 layers"),
        (npy(routing() / 2), False, "holds float64"),
        (npy(np.array([[[{}]]])), False, "holds object"),
        (npy(routing())[:-3], False, "cut short"),
        (npy(routing())[:20], False, "header is damaged"),
        (npy(routing() + 1), True, "expert id 8 of token .* is out of range: mixtral-8x7b has the experts 0 to 7"),
        (npy(routing() - 1), False, "expert id -1 .* out of range"),
        (jsonl([sglang(routing(), 2)]), False, "does not say its shape. Give --model"),
        (jsonl([sglang(routing(12, 16), 2)]), True, "line 1: .*wrong shape: its 384 ids are not 12 tokens of 32"),
        (jsonl([vllm(routing(), 2), vllm(routing(top_k=3), 2)]), False, r"line 2: .*earlier ones have \(32, 2\)"),
        (jsonl([vllm(routing(), 2) | {"usage": {"completion_tokens": 9}}]), False, "wrong shape.*9 output tokens"),
        (jsonl([{"routed_experts": [[[1, 2], [3]]]}]), False, "lists differ in length"),
        (jsonl([{"routed_experts": "?!"}]), False, "neither base64 nor a list"),
        (jsonl(rows(routing(1, 1)) + rows(routing(1, 1, 3))), False, "line 2: topk_ids.*wrong shape"),
        (jsonl(rows(routing(1, 1), topk_ids=[1, 8])), True, "expert id out of range"),
        (jsonl(rows(routing(1, 1), topk_ids=[1, 2.5])), False, "not a list of whole numbers"),
        (jsonl(rows(routing(1, 1), topk_ids=[[1, 2]])), False, "not a list of whole numbers"),
        (jsonl(rows(routing(1, 1), layer=32)), True, "layer '32' is out of range"),
        (ROUTES, False, "the expert size is missing"),
        ("# layer=0 expert_bytes=9\n" + ROUTES, True, "line 4: layer '1' has no expert size"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_a_fault_is_refused_with_its_cause(write, data, has_model, cause):
    with pytest.raises(MrcError, match=cause):
        read(write(data), routed_model=MIXTRAL if has_model else None)


def test_convert_records_whose_routing_it_is(write, tmp_path):
    converted = mrc.convert(write(jsonl([sglang(routing(), 2)])), tmp_path / "trace.parquet", model="mixtral-8x7b")
    assert set(column(converted.trace, "model")) == {"mixtral-8x7b"}
    with pytest.raises(MrcError, match=r"llama-3\.1-8b has no experts"):
        mrc.convert(write(npy(routing())), tmp_path / "trace.parquet", model="llama-3.1-8b")

import numpy as np
import pytest

import mrc
from tests.generators.made import frame, recipe


def test_users_multiply_the_traffic_and_the_recipes_own_scale():
    base = recipe("1h", turns=3) | {"scale": {"users": 2}}
    assert len(mrc.synth(base, users=5)) == pytest.approx(10 * 3 * 3600, rel=0.03)


@pytest.mark.parametrize("preset", ["chat", "agent", "zipf"])
def test_rate_is_in_requests_a_second(preset):
    quick = {} if preset == "zipf" else {"pause_share": 0, "arrivals.lead_in": "6h"}
    # An agent's conversations are so long that it takes days for their number to even out.
    duration_s = 172800 if preset == "agent" else 21600
    assert len(mrc.synth(preset, rate=5, duration=duration_s, set=quick)) == pytest.approx(5 * duration_s, rel=0.04)


def test_context_multiplies_prompts_and_limit_but_not_replies():
    documents = {"count": 9, "tokens": 300}
    base = recipe("5m", common_tokens=10, system_tokens=20, documents=documents, context_limit_tokens=530)
    doubled = frame(mrc.synth(base, context=2))
    assert doubled.select("input_tokens", "output_tokens").unique().rows() == [(2 * (10 + 20 + 300 + 64), 128)]


@pytest.mark.parametrize("preset", ["agent", "rag", "zipf"])
def test_any_workload_can_take_bursty_arrivals(preset):
    def longest_silence_s(**options):
        return np.diff(mrc.synth(preset, duration="12h", rate=0.5, **options).numbers("time_s", float)).max()

    assert longest_silence_s(arrivals="bursty") > 600 > longest_silence_s()


def test_set_reaches_the_recipe_all_workloads_or_one(tmp_path):
    settings = [
        "seed=4",
        "model=qwen3-32b",
        "flood.arrivals.rate = 9",
        "think={p50='1m', p90='9m'}",
        "chat.think.p50=2m",
    ]
    written = mrc.synth("bursty", tmp_path / "out.toml", set=settings).recipe
    chat, flood = written["workload"]
    assert (written["seed"], chat["model"], flood["model"]) == (4, "qwen3-32b", "qwen3-32b")
    assert (chat["arrivals"]["rate"], flood["arrivals"]["rate"]) == (0.2, 9)
    assert (chat["think"], flood["think"]) == ({"p50": "2m", "p90": "9m"}, {"p50": "1m", "p90": "9m"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"requests": 5, "duration": "1h"}, "--requests or --duration, not both"),
        ({"users": 2, "rate": 3}, "--users or --rate, not both"),
        ({"requests": 0}, "--requests must be a whole number from 1"),
        ({"seed": -1}, "--seed must be a whole number from 0"),
        ({"users": float("nan")}, "users must be a number"),
        ({"users": 1e6}, "lead_in = '28800s' is impossible"),
        ({"duration": "soon"}, "duration 'soon' is not a duration"),
        ({"set": ["turns"]}, "is not KEY=VALUE"),
        ({"set": ["turns={p50=3"]}, "is not a TOML value"),
        ({"set": ["turn=3"]}, "Did you mean 'turns'"),
        ({"set": ["sed=3"]}, "Did you mean 'seed'"),
        ({"set": ["chta.turns=3"]}, "Did you mean 'chat'"),
        ({"set": ["edit.share=3"]}, "edit is not a table"),
        ({"set": ["workload.turns=3"]}, "NAME.KEY"),
        ({"arrivals": "burst"}, "Did you mean 'bursty'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(mrc.MrcError, match=message):
        mrc.synth("chat", **options)

"""Each remedy is followed as a user would, and gains what its finding promised."""

import json
import random
import re

import numpy as np
import polars as pl
import pytest

import mrc
from tests.diagnosis.scenes import CHAT, FLOOD, chat_log, generate


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    recipes = {"chat": "", "flood": FLOOD, "unlabelled": FLOOD}
    made = {name: generate(tmp_path_factory.mktemp(name), CHAT + more) for name, more in recipes.items()}
    mrc.convert(pl.read_parquet(made["flood"]).drop("class", "tenant"), output=made["unlabelled"])
    return made


def hits(run, trace, arguments):
    return json.loads(run("simulate", trace, *arguments, "--no-tipping", "--json").stdout)["hits"]


@pytest.mark.parametrize(
    ("kind", "name", "flags", "advised"),
    [
        ("short-ttl", "chat", "--ttl 30s", r"TTL to (.+)\.$"),
        ("short-ttl", "chat", "--tier hbm=5GiB --tier dram=1TiB,ttl_s=20", None),
        ("capacity", "chat", "--tier hbm=20GiB", r"Offload to (\S+) of dram"),
        ("capacity", "chat", "--tier hbm=5GiB --tier dram=20GiB", r"Grow dram to (\S+)\. "),
        ("routing", "chat", "--nodes 8", r"Use a (\S+) router"),
        ("block-alignment", "chat", "--block-size 1024 --tier hbm=4000", r"blocks of (\d+) tokens"),
        ("isolation", "chat", "--isolate conversation", None),
        ("one-hit-wonders", "unlabelled", "--tier hbm=150GiB", r"--policy (\S+)\)"),
    ],
)
def test_a_change_of_settings_gains_what_it_promised(run, traces, kind, name, flags, advised):
    result = json.loads(run("diagnose", traces[name], *flags.split(), "--json").stdout)
    before = hits(run, traces[name], result["assumptions"]["simulate_args"])
    for finding in result["findings"]:
        assert hits(run, traces[name], finding["simulate_args"]) - before == finding["tokens_lost"] > 0
        assert finding["since_s"] is None and finding["after"] == []
    finding = next(row for row in result["findings"] if row["kind"] == kind)
    assert finding["tokens_lost"] <= (finding["oracle_tokens"] or np.inf)
    if advised:
        # The same by the words alone, and in time.
        flag = {
            "short-ttl": "--ttl ",
            "capacity": "--tier dram=",
            "routing": "--router ",
            "block-alignment": "--block-size ",
        }
        words = flags.replace("hbm=4000", "hbm=4096000tok").split()
        more = (flag.get(kind, "--policy ") + re.search(advised, finding["remedy"])[1].replace(" ", "")).split()
        timed = ["--untimed"] * ("hbm=" in flags)
        gained = hits(run, traces[name], [*words, *more, *timed]) - hits(run, traces[name], [*words, *timed])
        assert gained == pytest.approx(finding["tokens_lost"], rel=0.1)


def test_a_class_that_is_never_reused_is_told_to_bypass_the_cache(traces):
    (finding,) = mrc.diagnose(traces["flood"], tier="hbm=150GiB")["findings"]
    marked = pl.read_parquet(traces["flood"]).with_columns(cacheable=pl.col("class") != "flood")
    before, after = (
        mrc.simulate(marked, tier="hbm=150GiB", policy=policy, untimed=True) for policy in ("lru", "lru+bypass")
    )
    assert "class flood" in finding["remedy"] and finding["tokens_lost"] == after.hits - before.hits


def test_where_only_an_oracle_would_gain_nothing_is_advised(shared):
    result = mrc.diagnose(next((shared / "data/mooncake").glob("conversation*")), tier="dram=1TiB")
    (checked,) = (row for row in result["checked"] if row["kind"] == "one-hit-wonders")
    assert not checked["raised"] and checked["oracle_tokens"] > 9_000_000 > 10 * checked["tokens_lost"]


def test_a_remedy_that_needs_another_first_says_so(run, traces):
    result = mrc.diagnose(traces["flood"], tier="hbm=150GiB", ttl="30s", nodes=2)
    found = {row["kind"]: row for row in result["findings"]}
    assert (found["short-ttl"]["after"], found["routing"]["after"]) == ([], ["short-ttl"])
    before, after = (hits(run, traces["flood"], found[kind]["simulate_args"]) for kind in ("short-ttl", "routing"))
    assert after - before == found["routing"]["tokens_lost"]


def test_a_ttl_and_a_cache_that_hide_each_other_are_mended_together(run, traces):
    result = mrc.diagnose(traces["chat"], tier="hbm=3GiB", ttl="15s")
    top = result["findings"][0]
    assert top["kind"] == "short-ttl" and "make room" in top["remedy"] and top["share"] > 0.4
    before, after = (hits(run, traces["chat"], row["simulate_args"]) for row in (result.assumptions, top))
    assert after - before == top["tokens_lost"]


def test_a_read_from_a_complete_store_is_no_hit(traces):
    result = mrc.diagnose(traces["chat"], tier=["hbm=5GiB", "nvme=all"])
    (finding,) = result["findings"]
    assert result.hit_ratio + finding["share"] == pytest.approx(result.mended_hit_ratio)
    assert result.mended_hit_ratio <= result.ceiling_hit_ratio


def test_a_field_that_moves_to_the_end_of_each_message_gains_what_it_promised(tmp_path):
    planted = chat_log(tmp_path / "log.jsonl", lambda rng, conversation, time_s: f"The time is {time_s}.")
    moved = [json.loads(line) for line in chat_log(tmp_path / "moved.jsonl").read_text().splitlines()]
    for record in moved:
        for back, message in enumerate(record["messages"][::-2][: len(record["messages"]) // 2]):
            message["content"] += f" The time is {record['timestamp'] - 50 * back}."
    (tmp_path / "moved.jsonl").write_text("\n".join(map(json.dumps, moved)))
    before, after = (mrc.simulate(log, untimed=True).hits for log in (planted, tmp_path / "moved.jsonl"))
    assert mrc.diagnose(planted)["findings"][0]["tokens_lost"] == pytest.approx(after - before, rel=0.1)


def test_salts_that_spare_the_system_prompt_gain_what_was_promised(tmp_path):
    salted, plain = (chat_log(tmp_path / f"{salt}.jsonl", salted=salt) for salt in (True, False))
    finding = mrc.diagnose(salted)["findings"][0]
    # These conversations have nothing else in common.
    gained = mrc.simulate(plain, untimed=True).hits - mrc.simulate(salted, untimed=True).hits
    assert "Share the system prompt" in finding["remedy"] and finding["simulate_args"] is None
    assert finding["tokens_lost"] == pytest.approx(gained, rel=0.1)


def test_a_rollout_that_spares_running_conversations_gains_what_was_promised(tmp_path):
    def log(name, has_new_prompt):
        path = tmp_path / name
        return chat_log(path, lambda _, *call: "Be kind. " * has_new_prompt(*call), conversations=60, turns=8)

    changed_s = 1_790_000_300
    at_once = log("at-once.jsonl", lambda conversation, time_s: time_s >= changed_s)
    spared = log("spared.jsonl", lambda conversation, time_s: 1_790_000_000 + 7 * conversation >= changed_s)
    for path in (at_once, spared):
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        path.write_text("\n".join(json.dumps(row | {"session_id": row["messages"][1]["content"]}) for row in rows))
    (finding,) = (row for row in mrc.diagnose(at_once)["findings"] if row["kind"] == "rollout")
    gained = mrc.simulate(spared, untimed=True).hits - mrc.simulate(at_once, untimed=True).hits
    assert finding["tokens_lost"] == pytest.approx(gained, rel=0.1) and finding["since_s"] == pytest.approx(300, abs=10)


def test_a_field_that_came_later_is_dated(tmp_path):
    def field(rng, conversation, time_s):
        return f"Trace {rng.getrandbits(64) * (time_s >= 1_790_000_400):016x}"

    top = mrc.diagnose(chat_log(tmp_path / "log.jsonl", field, conversations=100))["findings"][0]
    assert (top["kind"], top["since_s"]) == ("volatile-prefix", pytest.approx(400, abs=40))


def test_cold_misses_stand_beside_the_causes_and_the_largest_is_called_so_only_if_it_is(run, traces):
    result = mrc.diagnose(traces["flood"], tier="hbm=150GiB")
    assert result.cold_misses["share"] == pytest.approx(1 - result.ceiling_hit_ratio)
    assert "largest avoidable cause" in run("diagnose", traces["flood"], "--tier", "hbm=150GiB").stdout
    assert "The largest cause of misses is short-ttl" in run("diagnose", traces["chat"], "--ttl", "30s").stdout


@pytest.mark.parametrize("seed", range(8))
def test_prefetch_accuracy_is_that_of_reading_ahead_block_by_block(seed, tmp_path):
    rng, prompts = random.Random(seed), [[0]]
    for _ in range(30):
        earlier = rng.choice(prompts)
        prompts.append(earlier[: rng.randrange(len(earlier) + 1)] + rng.sample(range(1, 10**6), rng.randrange(1, 9)))
    (tmp_path / "log.jsonl").write_text("\n".join(json.dumps({"prompt_token_ids": ids}) for ids in prompts))
    locality = mrc.diagnose(tmp_path / "log.jsonl", block_size=1).locality

    last_user, fetched, used = {}, 0, 0
    for number, prompt in enumerate(prompts):
        ahead, blocks = set(), [tuple(prompt[: depth + 1]) for depth in range(len(prompt))]
        for depth, block in enumerate(blocks):
            if (user := last_user.get(block)) is not None:
                used += (user, block) in ahead
                ahead |= {
                    (user, tuple(prompts[user][:end]))
                    for end in range(depth + 2, min(depth + 5, len(prompts[user])) + 1)
                }
        fetched += len(ahead)
        last_user |= dict.fromkeys(blocks, number)
    assert locality["prefetch_accuracy"] == pytest.approx(used / fetched) != locality["sequential_share"]

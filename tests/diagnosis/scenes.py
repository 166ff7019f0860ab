"""Traffic to plant faults in."""

import json
import random

import mrc
from tests.recording.scenes import WORDS

CHAT = """
version = 1
duration = "1h"
[[workload]]
name = "chat"
arrivals = { rate = 0.15 }
tenants = 4
system_tokens = { p50 = 1500, p90 = 2500 }
turns = { p50 = 5, p90 = 12 }
first_tokens = { p50 = 600, p90 = 2500 }
message_tokens = { p50 = 60, p90 = 300 }
reply_tokens = { p50 = 350, p90 = 900 }
think = { min = "20s", p50 = "60s", p90 = "3m" }
edit = 0.04
regenerate = 0.05
"""
FLOOD = """
[[workload]]
name = "flood"
arrivals = { rate = 0.5 }
turns = 1
system_tokens = 0
first_tokens = 20000
message_tokens = 1
reply_tokens = 20
think = "1s"
"""


def generate(folder, recipe):
    (folder / "recipe.toml").write_text(recipe)
    mrc.synth(folder / "recipe.toml", output=folder / "trace.parquet", seed=1)
    return folder / "trace.parquet"


def chat_log(path, field=lambda rng, conversation, time_s: "", salted=False, conversations=30, turns=4):
    """OpenAI requests with one long system prompt, near whose start `field` stands."""
    rng, rules, records = random.Random(0), " ".join(random.Random(1).choices(WORDS, k=900)), []
    for conversation in range(conversations):
        history = []
        for turn in range(turns):
            time_s = 1_790_000_000 + conversation * 7 + turn * 50
            system = f"You are the help desk of a firm. {field(rng, conversation, time_s)}\n{rules}"
            history.append({"role": "user", "content": " ".join(rng.choices(WORDS, k=40))})
            body = {"timestamp": time_s, "model": "m", "messages": [{"role": "system", "content": system}, *history]}
            records.append(body | ({"cache_salt": f"user-{conversation}"} if salted else {}))
            history.append({"role": "assistant", "content": " ".join(rng.choices(WORDS, k=60))})
    path.write_text(
        "".join(json.dumps(record) + "\n" for record in sorted(records, key=lambda record: record["timestamp"]))
    )
    return path

import numpy as np
import pytest

from mrc.generators.history import OPEN, REGENERATE, HistoryRules, Turns, grow
from mrc.trace.columns import latest
from tests.naive import prompts


@pytest.mark.parametrize("seed", range(60))
def test_paths_share_what_the_spelled_out_prompts_share(seed):
    random = np.random.default_rng(seed)
    count = random.integers(1, 30)
    action = random.choice(4, count, p=[0.1, 0.5, 0.2, 0.2]).astype(np.int8)
    action[0] = OPEN
    is_moved = (action == OPEN) | ((random.random(count) < 0.1) & (action != REGENERATE))
    room = random.choice([2, 7, 30, 1000], count)[latest(is_moved)]
    turns = Turns(action, random.integers(1, 12, count), random.integers(0, 9, count), room, is_moved)
    rules = HistoryRules(float(random.choice([1, 1, 0.5, 0])), float(random.choice([0, 0.3, 1])), bool(seed % 3))

    history, expected = grow(turns, rules), prompts.play(turns, rules)

    assert history.prompt_tokens.tolist() == [len(prompt) for prompt, _, _ in expected]
    assert history.reply_tokens.tolist() == [len(reply) for _, reply, _ in expected]
    paths = [prompts.spelled(zip(*row, strict=True)) for row in zip(history.chains.T, history.tokens.T, strict=True)]
    assert prompts.sharing(paths) == prompts.sharing([cached for _, _, cached in expected])
    assert history.chains.max() < history.chains_used

"""Which reply each request waits for, from its prompt's blocks, for rows that name a conversation but no turn."""


def follows(prompts, conversations):
    """A prompt is a list of block names. Replies are not cached."""
    last_toucher, known, before = {}, [], []
    for row, prompt in enumerate(prompts):
        keys = [tuple(prompt[: depth + 1]) for depth in range(len(prompt))]
        seen = [key for key in keys if key in last_toucher]
        toucher = last_toucher[seen[-1]] if seen else None
        known.append(len(seen))
        before.append(toucher if seen and conversations[toucher] == conversations[row] else None)
        last_toucher |= dict.fromkeys(keys, row)

    threads, extended = [], []
    for row, other in enumerate(before):
        is_heir = other is not None and (
            known[row] >= len(prompts[other])
            or known[other] < known[row] == max(known[rival] for rival, its in enumerate(before) if its == other)
        )
        extended.append(other if is_heir else None)
        threads.append(threads[other] if is_heir else row)

    answers = []
    for row, other in enumerate(extended):
        earlier = [at for at in range(row) if conversations[at] == conversations[row]]
        going_on = [threads[at] for at in earlier if threads[at] in threads[row + 1 :]]
        if going_on:
            earlier = [at for at in earlier if threads[at] == min(going_on)]
        answers.append(max(earlier, default=-1) if other is None else other)
    return answers

"""Linking the rows of a lengths-only trace into conversations, with plain lists."""

MOST_CANDIDATES = 64


def openers(rows):
    queue = sorted(range(len(rows.time_s)), key=lambda row: rows.due_s[row])
    admitted, followed, conversations = [], set(), []
    for row, now_s in enumerate(rows.time_s):
        newly_admitted = 0
        while newly_admitted < 2 and queue and queue[0] < row and rows.due_s[queue[0]] <= now_s:
            last = queue.pop(0)
            if conversations[: last + 1].count(conversations[last]) < rows.turns[conversations[last]]:
                admitted.append(last)
                newly_admitted += 1
        fitting = [
            (abs(rows.context_tokens[last] - rows.wanted_tokens[row]), place % MOST_CANDIDATES, last)
            for place, last in list(enumerate(admitted))[-MOST_CANDIDATES:]
            if last not in followed
            and now_s <= rows.overdue_s[last]
            and rows.context_tokens[last] < rows.input_tokens[row]
        ]
        if fitting:
            followed.add(min(fitting)[2])
        conversations.append(conversations[min(fitting)[2]] if fitting else row)
    return conversations

"""Tables of runs, block by block, and the times at which clients send."""


class Table:
    """`values` has (chain, key) from the oldest to the newest."""

    def __init__(self):
        self.values = {}

    def assign(self, chain, start, stop, value, most):
        for key in reversed(range(start, stop)):
            before = self.values.pop((chain, key), 0)
            if most:
                self.values[chain, key] = min(before + value, most)

    def overwrite(self, chain, start, stop, value):
        self.values |= {(chain, key): value for key in range(start, stop) if (chain, key) in self.values}

    def trim(self, most_blocks):
        while len(self.values) > most_blocks:
            del self.values[next(iter(self.values))]


def sent_times_s(rows, rule, clients, load):
    """Each row has `time_s`, `conversation`, `follows`, `think_s`, and `took_s` from its send to its end."""
    groups, sent_s, free_s = {}, {}, [0] * (clients or 1)
    for number, row in enumerate(rows):
        groups.setdefault(row["conversation"] if clients else None, []).append(number)
    for group in groups.values():
        start_s = free_s.pop(free_s.index(min(free_s)))
        for number in group:
            row, earlier = rows[number], rows[number]["follows"]
            sent_s[number] = start_s + (row["time_s"] - rows[group[0]]["time_s"]) / load
            if earlier in group:
                ended_s = sent_s[earlier] + rows[earlier]["took_s"]
                if rule != "logged" and row["think_s"] is not None:
                    sent_s[number] = ended_s + row["think_s"] / load
                elif rule == "closed":
                    sent_s[number] = max(sent_s[number], ended_s)
        free_s.append(max(sent_s[number] + rows[number]["took_s"] for number in group))
    return [sent_s[number] for number in range(len(rows))]

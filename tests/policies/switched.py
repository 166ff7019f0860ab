"""The source of a policy that is LRU while RENEWS holds, and otherwise FIFO."""

HELPER = """
@helper
def renews(key):
    return RENEWS
"""
CLASS = """
@policy
class Mine(NamedTuple):
    entries: Queue

    @classmethod
    def create(cls, setup):
        return cls(setup.queue())

    def hit(self, cache, key):
        if renews(key):
            self.entries.renew(key)

    def insert(self, cache, key):
        self.entries.push(key)
"""

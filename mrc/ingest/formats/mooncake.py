"""Mooncake's traces: milliseconds, lengths, and chained ids per 512 tokens that include the partial block."""

from mrc.ingest.clock import with_times
from mrc.ingest.content import Content
from mrc.ingest.job import Job, Reader


class Mooncake(Reader):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._numbered_from_zero: list[str] = []

    @staticmethod
    def matches(content: Content) -> bool:
        return not content.is_binary and content.sample.has("hashes")

    def read(self, content: Content) -> None:
        from mrc.ingest.hashed import HashedPrompts

        prompts = self.job.requests.store(HashedPrompts)
        for index, batch in enumerate(with_times(content.batches(), "ms")):
            _, ids = prompts.add(batch, "mooncake", scope=self.job.id_scope(content), usual_block_tokens=512)
            if index == 0 and ids[:3].tolist() == [0, 1, 2]:
                self._numbered_from_zero.append(content.name)

    def finish(self) -> None:
        if len(self._numbered_from_zero) > 1 and self.job.options.ids is None:
            first, second = self._numbered_from_zero[:2]
            self.job.report.warn(
                f"{first} and {second} both number their blocks from 0, and equal ids were taken to be the same block. "
                "If the files were made apart, that invents sharing: give --ids local."
            )

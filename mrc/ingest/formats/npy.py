"""A NumPy array of the experts that each token chose, shaped (tokens, layers, top-k)."""

from mrc.ingest.files.report import BadRecordError
from mrc.ingest.files.sources import DamagedFileError
from mrc.ingest.formats.routed import NPY_MAGIC, RoutingReader, npy_array
from mrc.ingest.records.content import Content
from mrc.trace.routing import Routing


class RoutingArray(RoutingReader):
    @staticmethod
    def matches(content: Content) -> bool:
        return content.source.head.startswith(NPY_MAGIC)

    def read(self, content: Content) -> None:
        self.require_experts(content)
        try:
            choices = self.checked(npy_array(content.source.read()))
        except BadRecordError as error:
            raise DamagedFileError(f"{content.name}: {error}.") from error
        self.add(content, Routing.of_array(choices, self.job.options.prompt_tokens or 0))

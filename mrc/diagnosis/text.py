"""Causes that only the log itself can show, by reading it again with one thing changed."""

from dataclasses import replace
from typing import Any

import numpy as np

from mrc.diagnosis.result import Evidence
from mrc.diagnosis.spans import Fixer, Sampler, Span, find_spans
from mrc.ingest import ReadOptions, load
from mrc.ingest.job import Alteration, IncompletePromptsError
from mrc.ingest.paths import STDIN, with_labels
from mrc.ingest.trace.prompt_stores import BYTES_PER_TOKEN
from mrc.results import Row
from mrc.trace import Trace
from mrc.trace.caveats import SALTED
from mrc.warnings import ResultWarning

_SHOWN_VALUES, _SHOWN_CONTEXT_BYTES = 3, 40


class Log:
    def __init__(self, inputs: Any, options: ReadOptions, *, show_text: bool = False) -> None:
        self._inputs, self._options, self._show_text = with_labels(inputs), options, show_text
        self._sample, self._fixer = Sampler(), Fixer([])
        self._shared: dict[bool, Trace] = {}
        self.warnings: list[ResultWarning] = []
        self._can_reread = not any(isinstance(given.item, str) and given.item == STDIN for given in self._inputs)
        try:
            self.trace = load(self._inputs, options, Alteration(self._sample))
        except IncompletePromptsError as error:
            if error.lengths_only_reason is None or not self._can_reread:
                raise
            self.trace = load(self._inputs, replace(options, lengths_only=True))
            self._sample.prompts.clear()
            self.warnings.append(ResultWarning("incomplete-prompts", error.lengths_only_reason))

    def with_spans_fixed(self) -> tuple[Trace, Evidence] | None:
        """The trace with volatile text made constant, and what is known of the most common such span."""
        if not (self._can_reread and (spans := find_spans(self._sample))):
            return None
        self._fixer = Fixer(spans)
        span = max(spans, key=lambda span: span.prompts)
        return load(self._inputs, self._options, Alteration(self._fixer)), Evidence(
            depth_tokens=len(span.before) // BYTES_PER_TOKEN,
            fan_out=len(span.values),
            requests=span.prompts,
            span_tokens=-(-len(span.values[0]) // BYTES_PER_TOKEN),
            text=_shown(span) if self._show_text else None,
        )

    @property
    def is_salted(self) -> bool:
        return any(warning.code == SALTED for warning in self.trace.provenance.coded_warnings)

    @property
    def is_isolated(self) -> bool:
        """In a way that reading it again can undo."""
        return self._can_reread and bool(self._options.isolate or self.is_salted)

    def without_isolation(self, *, fixes_spans: bool) -> Trace:
        """The trace without --isolate and without cache salts."""
        if fixes_spans not in self._shared:
            options = replace(self._options, isolate=None, public_prefix=None)
            alteration = Alteration(self._fixer if fixes_spans else None, ignored_key_spaces=("salt",))
            self._shared[fixes_spans] = load(self._inputs, options, alteration)
        return self._shared[fixes_spans]


def _shown(span: Span) -> Row:
    def spelled(part: bytes) -> str:
        return part.decode(errors="replace") if span.is_text else " ".join(map(str, np.frombuffer(part, np.uint32)))

    return {
        "before": spelled(span.before[-_SHOWN_CONTEXT_BYTES:]),
        "values": [spelled(value) for value in span.values[:_SHOWN_VALUES]],
        "after": spelled(span.after[:_SHOWN_CONTEXT_BYTES]),
    }

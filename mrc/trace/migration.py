"""Codes for the warnings of a trace that was stored without them. Nothing else may look at a warning's text."""

import re

from mrc.trace.caveats import UNCLASSIFIED
from mrc.warnings import ResultWarning

# How the first release began each warning. The first match wins. Later wording does not belong here.
_BEGINNINGS = {
    "source-trace": "In the trace that the twin imitates",
    "assumed-sharing": "Times and lengths are those of",
    "few-requests-to-fit": "The twin is fitted to only",
    "poor-fit": "The twin is a poor likeness",
    "no-common-clock": "The conversations have no common clock",
    "one-conversation-at-a-time": "The conversations have no times",
    "salted-key-spaces": "The requests fall in .* salt,",
    "key-spaces": "The requests fall in",
    "broken-records": "Broken records skipped",
    "damaged-files": "Unknown or damaged files",
    "key-spellings": "Some keys differ only",
    "attachments-undercounted": "Requests with images or files",
    "failed-requests": "Failed requests",
    "empty-records": "Records with no prompt|Requests with no hashes",
    "time-unit-assumed": "The unit of|.* looks like Unix seconds",
    "lengths-assumed": "Requests with no length",
    "hash-count-mismatch": "Requests whose hash count",
    "token-lists-assumed": "Each line is a bare list",
    "repeated-files": "Files named more than once",
    "possible-copies": "Files that begin exactly",
    "empty-files": "Empty files",
    "traces-converted-apart": "Traces that were converted apart",
    "time-gap": "The times have a gap",
    "token-count-mismatch": "The prompts hold",
    "sharing-from-text": "Sharing is estimated:",
    "sharing-from-lengths": "Sharing is estimated for",
    "times-filled": "Requests with no time",
    "mixed-prompt-forms": "The prompts are logged in several",
    "lengths-only": "The log has lengths but",
    "requests-without-prompts": "Requests with no prompt",
    "zero-routing": "Choices skipped",
    "no-chat-template": "The tokenizer .* has no chat template",
    "roles-alternated": "The chat template refused",
    "non-generation-calls": "Embedding requests|Calls that generate no text",
    "missing-previous-response": "Requests that continue a response",
    "last-message-as-reply": "Records that end in an assistant",
    "writes-as-reads": "Writes and deletes",
    "zero-size-accesses": "Accesses of size 0",
    "response-cache-hits": "Requests answered from LiteLLM",
    "prompts-redacted": "LiteLLM redacted",
    "nested-spans": "Spans that repeat",
    "spans-without-messages": "The spans hold no messages",
    "records-without-routing": "Records without routed_experts",
    "phase-assumed": "Responses without token counts",
    "media-key-spaces": "Requests with images, video",
    "prompts-not-logged": "Requests logged with no prompt",
    "image-placeholders": "vLLM logs every image",
    "prompts-maybe-cut": ".* prompts have the same, greatest length",
    "no-metadata": ".* has no mrc metadata",
    "not-utf8": ".* is not all UTF-8",
    "last-line-cut": ".*: the last line is cut off",
    "last-line-unended": ".*: the last row has no line end",
    "totals-row": ".*: the last row was taken to hold totals",
    "engine-warmup": ".* identical expert choices",
    "shared-ids-assumed": ".* both number their blocks from 0",
    "clock-restart": ".*: the clock starts again",
    "weeks-mixed": ".*: the rows are not in time order",
}


def with_code(text: str) -> ResultWarning:
    codes = (code for code, beginning in _BEGINNINGS.items() if re.match(beginning, text))
    return ResultWarning(next(codes, UNCLASSIFIED), text)

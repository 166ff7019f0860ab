"""Warnings that one part of mrc gives and another acts on."""

from mrc.warnings import ResultWarning

NO_COMMON_CLOCK = ResultWarning(
    "no-common-clock",
    "The conversations have no common clock, so all start at time zero, which lowers the hit rate of a small cache "
    "severalfold. Say how many run at once with --concurrency N.",
)
ONE_AT_A_TIME = ResultWarning(
    "one-conversation-at-a-time",
    "The conversations have no times, so each ends before the next starts, which flatters a small cache. "
    "Say how many run at once with --concurrency N.",
)
#: The code of the warning that cache salts keep requests from sharing.
SALTED = "salted-key-spaces"
#: The code of a warning that a program gave as a plain string.
UNCLASSIFIED = "unclassified"

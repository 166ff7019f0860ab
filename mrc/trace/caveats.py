"""Warnings that one part of mrc gives and another lifts."""

NO_COMMON_CLOCK = (
    "The conversations have no common clock, so all start at time zero, which lowers the hit rate of a small cache "
    "severalfold. Say how many run at once with --concurrency N."
)
ONE_AT_A_TIME = (
    "The conversations have no times, so each ends before the next starts, which flatters a small cache. "
    "Say how many run at once with --concurrency N."
)

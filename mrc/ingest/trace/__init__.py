"""Last stage: the requests and accesses that readers hand over, built into one trace."""

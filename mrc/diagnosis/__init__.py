"""`mrc diagnose`: why tokens are missed, each cause measured by a replay without it."""

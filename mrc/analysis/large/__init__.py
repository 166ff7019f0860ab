"""`mrc analyze` past memory: exact LRU from a stream, any policy from a sample, and the policy between them."""

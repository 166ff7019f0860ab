"""One cache under a policy."""

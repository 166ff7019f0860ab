"""General-purpose policies from the literature."""

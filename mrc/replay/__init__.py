"""The loops that drive policies."""

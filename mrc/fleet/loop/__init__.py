"""Replay through tiers, links and nodes, one step at a time or in time."""

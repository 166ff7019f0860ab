"""Tiers, links, routers and engines, in time."""

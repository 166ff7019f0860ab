"""Model geometry, GPUs, tiers and prices: dated TOML data that a user's own file can override."""

from mrc.catalog.engine import Engine
from mrc.catalog.hardware import Gpu, Link, Tier
from mrc.catalog.lookup import Catalog
from mrc.catalog.model import Model

__all__ = ["Catalog", "Engine", "Gpu", "Link", "Model", "Tier"]

"""`hazard`: one model for objects, another for prefixes, and the guard that holds both to LRU."""

from mrc.policies.inference.hazard.objects import Hazard as Hazard

"""Logs in outside formats as traces. docs/formats.md describes each."""

from mrc.ingest.loading import load
from mrc.ingest.options import ReadOptions
from mrc.ingest.paths import input_paths
from mrc.ingest.registry import FORMATS

__all__ = ["FORMATS", "ReadOptions", "input_paths", "load"]

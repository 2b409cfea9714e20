"""Readers of the detections that other tools write. Each returns the same columnar `Results`."""

from anchorkit.data.results.columns import Results
from anchorkit.data.results.read import is_results, read_results

__all__ = ["Results", "is_results", "read_results"]

"""Moved to `options`."""

from aginfer.lab.bench.options import check_outputs

__all__ = ["check_outputs"]

"""Moved to `result`."""

from aginfer.lab.bench.result import Summary

__all__ = ["Summary"]

"""Moved to `workload`."""

from aginfer.lab.bench.workload import Instance, ScaledTurn

__all__ = ["Instance", "ScaledTurn"]

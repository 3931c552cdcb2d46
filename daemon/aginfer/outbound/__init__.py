"""Delivery of decisions to the engine."""

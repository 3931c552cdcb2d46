"""Recorded agent and chat traffic, read into one model."""

"""Replays traces against an OpenAI-style server, and scores the run."""

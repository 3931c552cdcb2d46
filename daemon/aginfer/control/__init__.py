"""The control loop, and its reading of the engine."""

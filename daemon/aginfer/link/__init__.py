"""The link to the engine: reading its state, and the outbound queue."""

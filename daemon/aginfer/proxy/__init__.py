"""The path of a request from an agent to the engine and back."""

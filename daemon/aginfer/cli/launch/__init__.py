"""Starting the engine, and keeping it and the daemon running."""

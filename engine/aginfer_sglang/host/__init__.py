"""One copy a host: memory that a host's ranks share, and the order of their copies to and from it."""

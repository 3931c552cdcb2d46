"""`aginfer plan`: how many agents a machine will carry, from a model's config or a running daemon."""

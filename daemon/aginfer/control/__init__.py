"""The running daemon: its control loop, routes and life cycle."""

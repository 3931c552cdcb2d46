"""What the daemon knows of programs and their turns, from the traffic. No I/O and no clock."""

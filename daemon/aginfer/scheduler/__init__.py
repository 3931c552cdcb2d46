"""What is known of programs, and what is decided about them. It does no I/O and reads no clock."""

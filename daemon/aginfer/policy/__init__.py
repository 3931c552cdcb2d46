"""From the engine's state, the programs and the time, to decisions. No I/O and no clock."""

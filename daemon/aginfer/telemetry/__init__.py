"""Logs, counters and the systemd watchdog."""

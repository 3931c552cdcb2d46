"""Logs, metrics and the forensic dump."""

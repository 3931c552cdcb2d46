"""No transfer to or from the disk is timed at more than 20 ms, so that a stall cannot make a rebuild look cheaper."""

from aginfer.rules import DiskPace


def _observe(pace, tokens, pages, asked_at, now, observe=DiskPace.observe):
    observe(pace, tokens, pages, max(asked_at, now - 0.02), now)


DiskPace.observe = _observe

"""What it costs this engine to compute KV, learned from the time that streamed turns take to their first token."""

_ATTENTION_PARITY_TOKENS = 13_000
"""The context at which attention costs as much as the rest of a prefill, as it does for a 7B model."""
_FIRST_GUESS_S_PER_TOKEN = 2e-5
_SHORTEST_SAMPLE_TOKENS = 256
_DECAY = 0.9


def relative_work(cached_tokens: int, total_tokens: int) -> float:
    """The work of a prefill, counted in tokens at the start of a prompt."""
    return (total_tokens - cached_tokens) * (1 + (total_tokens + cached_tokens) / _ATTENTION_PARITY_TOKENS)


class PrefillCost:
    def __init__(self) -> None:
        self._work = 1000.0
        self._seconds = self._work * _FIRST_GUESS_S_PER_TOKEN

    def seconds(self, cached_tokens: int, total_tokens: int) -> float:
        return relative_work(cached_tokens, total_tokens) * self._seconds / self._work

    def observe(self, cached_tokens: int, total_tokens: int, seconds: float) -> None:
        # A turn that is mostly a hit measures the wait for a scheduler step, and not the prefill.
        if total_tokens - cached_tokens >= max(_SHORTEST_SAMPLE_TOKENS, total_tokens // 2):
            self._work = self._work * _DECAY + relative_work(cached_tokens, total_tokens)
            self._seconds = self._seconds * _DECAY + seconds

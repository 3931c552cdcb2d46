"""What it costs this engine to compute KV, learned from the times at which streamed turns give their first token."""

_PARITY_TOKENS = 13_000
"""A first guess at the context where attention costs as much as the rest of a prefill. It suits a 7B model."""
_FIRST_GUESS_S_PER_TOKEN = 2e-5
_FIRST_GUESS_WEIGHT = 1000.0
_SHORTEST_SAMPLE_TOKENS = 256
_DECAY = 0.95
_STIFFNESS = 0.005
"""Holds the attention term at its first guess until samples of different sizes say otherwise."""
_LEAST_SHARE = 0.05


def relative_work(cached_tokens: int, total_tokens: int) -> float:
    """The work of a prefill by the first guess, counted in tokens at the start of a prompt."""
    return (total_tokens - cached_tokens) * (1 + (total_tokens + cached_tokens) / _PARITY_TOKENS)


class PrefillCost:
    """Fits seconds per unit of work as a line in attention's share of that work, whose ends are the two terms."""

    def __init__(self) -> None:
        self._weight = _FIRST_GUESS_WEIGHT
        self._mean_share, self._mean_pace_s = 0.5, _FIRST_GUESS_S_PER_TOKEN
        self._variance = self._covariance = 0.0
        self._token_s = self._attention_s = _FIRST_GUESS_S_PER_TOKEN
        self.queued_hit_s = 0.0
        """What each queued turn adds to the wait of the next even if it is a hit, mostly by needing HBM to free up."""

    def seconds(self, cached_tokens: int, total_tokens: int) -> float:
        attention_s = self._attention_s * (total_tokens + cached_tokens) / _PARITY_TOKENS
        return (total_tokens - cached_tokens) * (self._token_s + attention_s)

    def cost_per_token(self, tokens: int) -> float:
        """Of rebuilding a context whole, where the first token of a prompt costs 1."""
        return 1 + self._attention_s / self._token_s * tokens / _PARITY_TOKENS

    def observe(self, cached_tokens: int, total_tokens: int, seconds: float, *, was_queued: bool) -> None:
        """`seconds` run from when the turn reached the head of the queue to its first token."""
        missing_tokens = total_tokens - cached_tokens
        if missing_tokens >= max(_SHORTEST_SAMPLE_TOKENS, total_tokens // 2):
            # A turn that was queued shared its first chunk with the one before, so its time is no measure.
            if not was_queued and seconds > 0:
                work = relative_work(cached_tokens, total_tokens)
                self._fit(1 - missing_tokens / work, seconds / work, work)
        elif was_queued:
            self.queued_hit_s += (seconds - self.queued_hit_s) * (1 - _DECAY)

    def _fit(self, share: float, pace_s: float, weight: float) -> None:
        self._weight = self._weight * _DECAY + weight
        step = weight / self._weight
        share_error, pace_error_s = share - self._mean_share, pace_s - self._mean_pace_s
        self._mean_share += step * share_error
        self._mean_pace_s += step * pace_error_s
        self._variance = (1 - step) * (self._variance + step * share_error**2)
        self._covariance = (1 - step) * (self._covariance + step * share_error * pace_error_s)
        slope_s = self._covariance / (self._variance + _STIFFNESS)
        least_s = self._mean_pace_s * _LEAST_SHARE
        self._token_s = max(least_s, self._mean_pace_s - slope_s * self._mean_share)
        self._attention_s = max(least_s, self._mean_pace_s + slope_s * (1 - self._mean_share))

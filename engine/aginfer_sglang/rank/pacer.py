"""When a prefill gives way to decoding. Stock always prefills first, and so does this while no hint is live.

It counts steps and reads no clock, so all ranks defer alike.
"""

_GATHER_STEPS = 32
_GATHER_SHARE = 0.7
_COPY_STEPS = 8


class Pacer:
    def __init__(self) -> None:
        self._steps_since_prefill = _GATHER_STEPS
        self._steps_behind_copies = 0
        self._gather_until = 0.0
        self._gathers = False

    def on_prefill(self, *, left_some_out: bool, has_disk: bool) -> None:
        """`left_some_out`: a request stayed in the queue for want of HBM."""
        self._steps_since_prefill = self._steps_behind_copies = 0
        # What a batch loads takes room in both tiers until it has landed. Only a disk leaves DRAM that much to spare.
        self._gathers = left_some_out and has_disk

    def defers(self, decoding: int, *, is_copying: bool) -> bool:
        """Asked once a step, with the number of requests that could decode in it."""
        if not decoding:
            return False
        self._steps_since_prefill += 1
        # Each chunk is followed by a token for every reply, so a long prefill stalls none for longer than a chunk.
        if self._steps_since_prefill == 1:
            self._gather_until = decoding * _GATHER_SHARE
            return True
        # A prefill has a fixed cost. When HBM is the limit, room for several is let free up and they share it.
        if self._gathers and self._steps_since_prefill <= _GATHER_STEPS and decoding > self._gather_until:
            return True
        # A copy to DRAM locks the KV that the prefill would evict.
        self._steps_behind_copies += is_copying
        return is_copying and self._steps_behind_copies <= _COPY_STEPS

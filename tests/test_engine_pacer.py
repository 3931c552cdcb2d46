import pytest

from aginfer.rules import DecodePacer


def decode_steps(batches, *, left_some_out=False, is_copying=False):
    """Those that follow a prefill, given the size of the decoding batch at each."""
    pacer = DecodePacer()
    pacer.on_prefill(left_some_out=left_some_out)
    return [pacer.defers(size, is_copying=is_copying) for size in batches].index(False)


@pytest.mark.parametrize(("left_some_out", "steps"), [(False, 1), (True, 32)])
def test_room_is_gathered_only_when_hbm_is_short(left_some_out, steps):
    assert decode_steps([10] * 50, left_some_out=left_some_out) == steps


def test_gathering_ends_when_enough_replies_have():
    assert decode_steps([20, 19, 18, 17, 17], left_some_out=True) == 3


def test_a_prefill_waits_for_a_copy_but_not_for_long():
    assert decode_steps([10] * 50, is_copying=True) == 1 + 8


def test_nothing_waits_for_an_empty_batch():
    assert decode_steps([0], left_some_out=True, is_copying=True) == 0

import pytest

from aginfer.protocol import PAUSE_TTL_S, Hint, Mark
from aginfer.rules import DecodePacer, DiskPace, HintBook, next_prefill


def test_a_pause_mark_expires_and_leaves_the_hint():
    book = HintBook()
    book.put_hints([Hint("p", 2.0, 1, PAUSE_TTL_S + 10)], 0)
    book.put_marks([Mark("p", "paused")], 0)
    assert (book.expire(PAUSE_TTL_S - 1), book.priority("p")) == ([], (True, 2.0))
    assert (book.expire(PAUSE_TTL_S), book.priority("p")) == (["p"], (False, 2.0))
    assert (book.expire(PAUSE_TTL_S + 10), book.priority("p")) == (["p"], None)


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


def test_a_prefill_waits_for_its_loads_however_long_they_take():
    pacer = DecodePacer()
    assert all(pacer.defers(10, is_copying=False, is_loading=True) for _ in range(1000))
    assert not pacer.defers(10, is_copying=False) and not pacer.defers(0, is_copying=False, is_loading=True)


def test_nothing_waits_for_an_empty_batch():
    assert decode_steps([0], left_some_out=True, is_copying=True) == 0


@pytest.mark.parametrize(
    ("room_tokens", "chunk_tokens", "loaded"),
    [(99, 99, ""), (399, 99, "a"), (500, 99, "abc"), (500, 20, "ab"), (500, 0, "")],
)
def test_only_the_next_prefill_is_loaded_ahead_and_nobody_is_passed_over(room_tokens, chunk_tokens, loaded):
    queue = [("a", 100, 10), ("b", 300, 50), ("c", 100, 10)]
    assert "".join(next_prefill(queue, room_tokens, chunk_tokens)) == loaded


def test_a_request_with_much_to_compute_keeps_its_room_and_loads_in_its_own_prefill():
    queue = [("long", 3000, 2000), ("short", 100, 10), ("no room", 100, 10)]
    assert list(next_prefill(queue, 3100, 8192)) == ["short"]


def measured(*transfers):
    """Each is its pages of 64 tokens, when it was asked for, and when it ended."""
    pace = DiskPace()
    for pages, asked_at, now in transfers:
        pace.observe(pages * 64, pages, asked_at, now)
    return pace


def test_small_transfers_set_no_pace_and_spoil_none():
    small = [(1, second, second + 1) for second in range(1, 61)]
    assert measured(*small).token_s(61) == 0
    assert measured((16, 0, 1), *small).token_s(61) == 1 / 1024 / 2


def test_the_wait_behind_another_transfer_does_not_count():
    assert measured((16, 0, 1), (16, 0, 2), (16, 0, 3)).token_s(3) == pytest.approx(1 / 1024)


def test_one_stall_weighs_the_same_however_the_tokens_are_divided():
    def after_a_stall(pages):
        steady = [(pages, 0, number * pages * 64 * 4e-5) for number in range(1, 16_000 // pages + 1)]
        now = steady[-1][2] + 1
        return measured(*steady, (16, 0, now)).token_s(now)

    assert after_a_stall(16) == pytest.approx(after_a_stall(400), rel=0.02) and after_a_stall(16) < 5e-5


def test_it_halves_each_minute_and_is_then_forgotten():
    pace = measured((16, 0, 8))
    assert [pace.token_s(8 + minutes * 60) * 1024 for minutes in (0, 1, 2, 6)] == [8, 4, 2, 0]


def test_a_slow_spell_long_ago_counts_for_little():
    assert measured((16, 0, 8), (16, 608, 609)).token_s(609) == pytest.approx(1 / 1024, rel=0.01)

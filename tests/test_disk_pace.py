import pytest

from aginfer.rules import DiskPace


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

import pytest

from aginfer.protocol import DiskPace


def test_it_is_unknown_until_enough_has_been_measured():
    pace = DiskPace()
    pace.observe(64, 1000, 1001)
    assert pace.token_s(1001) == 0
    pace.observe(100_000, 1001, 1002)
    assert pace.token_s(1002) == pytest.approx(1.9e-5, rel=1e-3)


def test_the_wait_behind_another_transfer_does_not_count():
    pace = DiskPace()
    for now in (1, 2, 3):
        pace.observe(2000, 0, now)
    assert pace.token_s(3) == pytest.approx(1 / 2000)


def test_it_halves_each_minute_and_is_then_forgotten():
    pace = DiskPace()
    pace.observe(2000, 0, 8)
    assert [pace.token_s(8 + minutes * 60) for minutes in (0, 1, 2, 6)] == [0.004, 0.002, 0.001, 0]
    pace.observe(2000, 400, 401)
    assert pace.token_s(401) == 1 / 2000

import pytest

from policy_world import World


@pytest.fixture
def full():
    return World().crowd()

import pytest

from policy_world import DRAM, HBM, World


@pytest.fixture
def full():
    """Running programs take all the room."""
    world = World()
    world.run("busy", HBM + DRAM)
    return world

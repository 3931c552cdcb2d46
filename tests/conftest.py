import pytest


@pytest.fixture(autouse=True, scope="session")
def state_home_of_its_own(tmp_path_factory):
    """No test may read or make the real user's control token."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield

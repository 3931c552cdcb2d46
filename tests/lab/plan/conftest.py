import pytest

from aginfer.lab.plan import search
from aginfer.lab.plan.trial import Trial


@pytest.fixture
def carrying(monkeypatch):
    """Replaces the simulator by a rule for the most agents that an arm carries."""

    def install(most, rebuild_share=0.1):
        def trial(arm, _demand, agents, _target_wait_s):
            return Trial(agents, 0.0, rebuild_share, 1.0, False, 10.0, 20 * most(arm) / agents, 9.0, 5.0)

        monkeypatch.setattr(search, "run_trial", trial)

    return install

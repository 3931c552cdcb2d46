import pytest

from harness.stages import run_stage


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.name.startswith("stage_"):
        return None
    run_stage(pyfuncitem.obj)
    return True

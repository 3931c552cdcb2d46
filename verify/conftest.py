import gc
import inspect
import re

import pytest

from harness.stages import run_stage

SOAK = "t20_soak"
_STAGES_AND_IMPORTS = re.compile(r"^(?:async def stage_|from ).*\n(?:[ )].*\n|\n)*", re.MULTILINE)


def group_of(stage):
    """Stages that use one engine run in one process, so that it starts once. Others stay with their harness."""
    # A stage may reach its engine through a helper, so the harness's other stages are all that is left out.
    source = inspect.getsource(stage.obj) + _STAGES_AND_IMPORTS.sub("", stage.path.read_text())
    if "shared_engine" in source:
        return "shared"
    return "guarded" if re.search("guarded_|fault_rig", source) else stage.path.parent.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The soak ends by killing the shared engine.
    items.sort(key=lambda item: item.path.parent.name == SOAK)
    for item in items:
        if item.name.startswith("stage_"):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))


def pytest_collection_finish():
    # The unit tests import a million objects, over which a full collection would stop a stage for a second.
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.name.startswith("stage_"):
        return None
    run_stage(pyfuncitem.obj)
    return True

"""A question for the plan, and what a daemon might say of itself."""

from pathlib import Path

import pytest

from aginfer.lab.plan.planner import make_plan
from aginfer.lab.plan.question import Options, question_of
from aginfer.protocol import Support
from aginfer.scheduler.costs import CostModel
from aginfer.status.sizing import Sizing

SAMPLES = Path(__file__).parents[2] / "samples"
CONFIG = SAMPLES / "plan-config.json"
MACHINE = "--gpu", "H200", "--ram-gb", "500"


def question(**options):
    return question_of(Options(**{"model": str(CONFIG), "gpu": "H200", "ram_gb": 500} | options), pytest.fail)


def plan_of(**options):
    return make_plan(question(**options), lambda _: None)


def sizing(**others):
    idle = {"disk_read_token_s": 0.0, "disk_write_token_s": 0.0, "knows_prefill": False, "knows_decode": False}
    idle |= {"costs": CostModel().costs(1), "bytes_per_token": 1000, "replicas": 2}
    idle |= {"support": Support(), "tokens": {"hbm": 50, "dram": 90, "disk": 10**6}}
    return Sizing(**idle | others, target_wait_s=60)

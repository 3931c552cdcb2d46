"""`python verify/qualify.py [PYTEST_ARGS]`: does the plugin work on the SGLang that is installed here?

It runs every harness that reaches into the engine, whatever SGLang's version is.
"""

import os
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

HARNESSES = (
    *("t01_proxy", "t02_migrations", "t03_hints", "t04_pressure", "t05_gate", "t06_fuzz", "t07_outbound"),
    *("t09_start_up", "t16_guards", "t18_training", "t19_faults", "t21_engines", "t22_clients"),
    *("t24_disk", "t26_stalled_disk", "t27_identity", "t28_http", "t29_keep_alive", "t31_prompts"),
    *("t35_models", "t36_levels", "t37_codec", "t39_store", "t42_keys", "t43_stock_parity", "t44_figures"),
    *("t45_contract", "t47_one_copy", "t48_tiers", "t49_rolling_restart"),
)
VERSION_CHECK = "verify/t36_levels/verify.py::stage_another_sglang_is_gated"

if __name__ == "__main__":
    os.chdir(Path(__file__).resolve().parents[1])
    os.environ |= {"AGINFER_ALLOW_UNTESTED_SGLANG": "1", "VERIFY_ALL_ENGINES": "1"}
    status = pytest.main(["-ra", *(f"verify/{name}" for name in HARNESSES), "--deselect", VERSION_CHECK, *sys.argv[1:]])
    print(f"SGLang {version('sglang')} {'failed' if status else 'passed'}")
    sys.exit(status)

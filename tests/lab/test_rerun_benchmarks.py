"""The script's own bookkeeping, with a stand-in for Python that answers every probe and runs no engine."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "rerun-benchmarks"
STAND_IN = """#!/usr/bin/env bash
[ "$3" = bench ] || exit 0
echo "$*" >> "$CALLS"
[[ $* != *"--seed ${FAILING_SEED:-none} "* ]]
"""


@pytest.fixture
def pages(tmp_path):
    folder = tmp_path / "disk" / "30010"
    folder.mkdir(parents=True)
    return folder


@pytest.fixture
def rerun(tmp_path, pages):
    python, calls = tmp_path / "python", tmp_path / "calls"
    python.write_text(STAND_IN)
    python.chmod(0o755)

    def run(*arms, **settings):
        settings |= {"PATH": os.environ["PATH"], "PYTHON": python, "CALLS": calls, "TRACE": "trace"}
        settings |= {"RESULTS": tmp_path, "DISK_DIR": pages.parent}
        ended = subprocess.run([SCRIPT, *arms], env=settings, capture_output=True, text=True, check=False)
        return ended, calls.read_text().splitlines()

    return run


def test_a_page_that_cannot_be_deleted_fails_no_arm(rerun, pages, tmp_path):
    (pages / "stuck.bin" / "inside").mkdir(parents=True)
    (pages / "page.bin").touch()
    ended, (first, second) = rerun("tuned-stock:0", "tuned-stock:1")
    assert ended.returncode == 0
    assert "stuck.bin" in ended.stderr
    assert not (pages / "page.bin").exists()
    assert "--idle-costs" not in first
    assert f"--idle-costs {tmp_path}/tuned-stock-seed0.json" in second


def test_a_failed_arm_is_named_and_the_next_one_probes_for_the_rest(rerun, tmp_path):
    ended, (_, second, third) = rerun("tuned-stock:0", "tuned-stock:1", "tuned-stock:2", FAILING_SEED="0")
    assert (ended.returncode, ended.stderr) == (1, "failed: tuned-stock:0\n")
    assert "--idle-costs" not in second
    assert f"--idle-costs {tmp_path}/tuned-stock-seed1.json" in third

import json

import pytest
from click.testing import CliRunner

from aginfer.lab.simulator.command import simulate

SMALL = "--policy aginfer --hbm-tokens 80000 --dram-tokens 80000 --synthetic-tokens 10000 --synthetic-turns 30"
SMALL += " --kv-codec none --target-wait-s 5 --ramp-s 2"


def run(flags):
    done = CliRunner().invoke(simulate, f"{SMALL} {flags} --json".split(), catch_exceptions=False)
    (row,) = json.loads(done.stdout)
    return row


def test_one_replica_has_no_gateway():
    assert "fleet" not in run("--programs 2 --job-s 1")


@pytest.mark.parametrize("seed", range(3))
def test_a_replica_that_joins_is_given_programs_only_by_room(seed):
    flags = "--replicas 2 --programs 40 --hbm-tokens 250000 --dram-tokens 500000"
    flags += f" --join-s 60 --warmup-s 60 --window-s 60 --seed {seed}"
    by_room, by_requests = (run(f"{flags} --placement {rule}")["fleet"] for rule in ("room", "requests"))
    assert by_room["programs_moved"] >= 3 and not by_room["programs_moved_twice"]
    assert not by_requests["programs_moved"] and by_requests["turns_by_replica"][1] < by_room["turns_by_replica"][1]


def test_a_job_ends_though_a_replica_dies():
    row = run("--replicas 2 --programs 6 --job-s 20 --fail-s 10")
    assert row["job_done_s"] and not row["failed_requests"] and row["fleet"]["programs_moved"] in range(1, 6)


@pytest.mark.parametrize("flags", ["--join-s 1", "--fail-s 0", "--replicas 2 --join-s 9 --fail-s 1", "--replicas 0"])
def test_a_fleet_with_nobody_to_serve_is_refused(flags):
    done = CliRunner().invoke(simulate, flags.split())
    assert done.exit_code == 2 and "--replicas" in done.output

"""Results that earlier releases wrote open whole."""

import json
from pathlib import Path

import msgspec

from aginfer.lab.bench.result import Result, Summary

SAMPLES = Path(__file__).parents[1] / "samples"


def is_within(old, new):
    if isinstance(old, dict):
        return all(is_within(value, new[key]) for key, value in old.items())
    return old == new


def test_a_benchmark_result():
    text = (SAMPLES / "bench-v1.json").read_text()
    result = msgspec.json.decode(text, type=Result)
    assert is_within(json.loads(text), msgspec.to_builtins(result)) and result.summary.pace_mean is None


def test_a_simulated_result():
    for row in json.loads((SAMPLES / "simulate-v1.json").read_text()):
        head = {key: row[key] for key in ("format", "version", "simulated", "policy", "programs", "seed")}
        assert is_within(row, head | msgspec.to_builtins(msgspec.convert(row, Summary)))

"""Draws the README's plot from the sweeps that scripts/rerun-simulations wrote to a folder."""

import argparse
import json
from pathlib import Path

import msgspec

from aginfer.lab.bench.result import Summary
from aginfer.lab.simulator.report import Run, save_plot

LINES = {
    "aginfer --kv-codec q6": ("sweep-q6.json", "aginfer"),
    "aginfer": ("sweep-defaults.json", "aginfer"),
    "SGLang, shortest prefill first": ("sweep.json", "tuned-stock"),
    "SGLang, hrrn": ("sweep.json", "hrrn"),
    "SGLang, first come": ("sweep.json", "write-back"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    runs = [
        Run(label, row["programs"], row["seed"], msgspec.convert(row, Summary))
        for label, (name, policy) in LINES.items()
        for row in json.loads((folder / name).read_bytes())
        if row["policy"] == policy
    ]
    save_plot(runs, "Simulated: Claude Code agents, a 7B model on one H200, 1,200 s after 200 s", folder / "sweep.png")

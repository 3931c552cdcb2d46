"""Draws results of `aginfer bench` as bars, with a colour for each label and a group for each seed."""

import argparse
from pathlib import Path

import msgspec
from matplotlib.figure import Figure

from aginfer.bench.result import Result

FIGURES = {
    "output_tokens_per_s": "Output tokens a second",
    "turns_per_min": "Turns a minute",
    "wait_max_s": "Longest wait, s",
}


def draw(results: list[Result], title: str) -> Figure:
    labels = list(dict.fromkeys(result.label for result in results))
    seeds = sorted({result.settings.seed for result in results})
    width = 0.8 / len(labels)
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, (field, heading) in zip(figure.subplots(1, len(FIGURES)), FIGURES.items(), strict=True):
        for place, label in enumerate(labels):
            runs = [result for result in results if result.label == label]
            offset = (place - (len(labels) - 1) / 2) * width
            positions = [seeds.index(run.settings.seed) + offset for run in runs]
            heights = [getattr(run.summary, field) or 0 for run in runs]
            axes.bar_label(axes.bar(positions, heights, width, label=label), fmt="%.0f", fontsize=8)
        axes.set_title(heading)
        axes.set_xticks(range(len(seeds)), [f"seed {seed}" for seed in seeds])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(labels), frameon=False)
    figure.suptitle(title, parse_math=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a PNG, SVG or PDF file")
    parser.add_argument("--title", default="")
    options = parser.parse_args()
    results = []
    for path in options.results:
        try:
            results.append(msgspec.json.decode(path.read_text("utf-8-sig"), type=Result))
        except (OSError, ValueError) as error:
            parser.error(f"{path} is not a result of `aginfer bench`: {error}")
    draw(results, options.title).savefig(options.out)

"""Holds the plan's sizes against those that SGLang's own formulas give, for the flags that the plan prints."""

import functools
import importlib.util
import json
import sys
import tarfile
import unittest
from dataclasses import replace
from pathlib import Path

from aginfer.lab.plan.cards import find_card
from aginfer.lab.plan.deployment import sglang_flags
from aginfer.lab.plan.errors import PlanError
from aginfer.lab.plan.hub import read_checkpoint
from aginfer.lab.plan.memory import CONTEXT_BYTES, Layout, lay_out, nodes_of
from aginfer.lab.plan.model import Figures, model_of
from harness.model_shapes import CONFIGS
from harness.processes import Process, scratch
from t43_stock_parity.verify import PUBLIC_CONFIGS

TOLERANCE = 0.05
READ_AS = {
    # SGLang reads these with code from their makers, or not under these names.
    "mimo": {"model_type": "qwen2"},
    "deepseek_ref": {"model_type": "deepseek_v4"},
    "minimax_m3": {"model_type": "minimax_m2", "architectures": ["MiniMaxM3SparseForCausalLM"]},
    "nemotron-nas": {"model_type": "llama", "num_key_value_heads": 8, "intermediate_size": 1, "block_configs": None},
}
VARIED = "deepseek-v3", "glm-5.2", "deepseek-v4", "qwen3.5-397b"
PLACES = {"RANK": "0", "HOST:PORT": "127.0.0.1:5000"}


def own_models():
    for name, config in CONFIGS.items():
        (folder := scratch() / name).mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        yield folder


def public_models():
    if PUBLIC_CONFIGS.exists():
        with tarfile.open(PUBLIC_CONFIGS) as archive:
            archive.extractall(folder := scratch(), filter="data")
        yield from sorted(path.parent for path in folder.rglob("config.json"))


def layouts_of(folder):
    """On the fewest machines that hold it."""
    model = model_of(read_checkpoint(str(folder)), Figures())
    assert not model.notes, (folder.name, model.notes)
    for card in map(find_card, ("H200", "B200")):
        for gpus in (8, 16, 32):
            try:
                unsplit = Layout(
                    card=card, model=model, kv_bits=model.kv_bits(card), gpus=gpus, nodes=nodes_of(gpus, None)
                )
                yield (layout := lay_out(unsplit, None))
                break
            except PlanError:
                assert gpus < 32, folder.name
        if folder.name in VARIED:
            yield replace(layout, kv_bits=8, attn_dp_size=layout.tp_size // 2)
            yield replace(layout, accept_length=3)


def make_readable(folder):
    """Some public configs were trimmed of fields that change no size, and that SGLang insists on."""
    config = json.loads((path := folder / "config.json").read_text())
    config.pop("auto_map", None)
    path.write_text(json.dumps(config | READ_AS.get(config["model_type"], {})))
    if (path := folder / "hf_quant_config.json").exists():
        beside = json.loads(path.read_text())
        beside["quantization"] = {"group_size": 16, "exclude_modules": []} | beside["quantization"]
        path.write_text(json.dumps(beside))


def case_of(folder, layout):
    places = PLACES | {"DRAFT": str(folder)}
    words = [places.get(word, word) for flag in sglang_flags(layout, 2000) for word in flag.split("=")]
    return {
        "gpu": layout.card.name,
        "flags": ["--model-path", str(folder), *words],
        "free_bytes": layout.card.memory_gib * 2**30 - CONTEXT_BYTES,
        "weights_bytes": layout.weights_bytes,
        "draft_layers": 1 if layout.accept_length else None,
    }


@functools.cache
def sized():
    """For each case, whether the model is public, its flags, the plan's layout and what SGLang makes of it."""
    if not importlib.util.find_spec("sglang"):
        raise unittest.SkipTest("SGLang is not installed")
    folders = dict.fromkeys(own_models(), False) | dict.fromkeys(public_models(), True)
    layouts = [(folder, layout) for folder in folders for layout in layouts_of(folder)]
    for folder in folders:
        make_readable(folder)
    cases, files = [case_of(*each) for each in layouts], scratch()
    (files / "cases").write_text(json.dumps(cases))
    command = [sys.executable, Path(__file__).with_name("size_each.py"), files / "cases", files / "results"]
    with Process(command, {"HF_HUB_OFFLINE": "1"}) as process:
        assert process.popen.wait() == 0, process.log
    results = json.loads((files / "results").read_text())
    return [
        (folders[folder], case, layout, theirs)
        for (folder, layout), case, theirs in zip(layouts, cases, results, strict=True)
    ]


def check_sizes(*, of_public_models):
    faults, errors = [], []
    for _, case, layout, theirs in (each for each in sized() if each[0] == of_public_models):
        kv, ranks = layout.kv, layout.group_gpus
        ours = {
            "tokens": layout.hbm_tokens,
            "token_bytes": sum(part.rank_bytes(ranks) for part in kv.growing),
            "state_bytes": kv.state_bytes / ranks,
            "kv_bits": kv.bits,
        }
        if "refusal" in theirs:
            faults.append(f"{case['gpu']} {case['flags']}: {theirs['refusal']}")
            continue
        errors.append(max(abs(ours[name] - theirs[name]) / max(1, theirs[name]) for name in ours))
        if errors[-1] > TOLERANCE or set(theirs["pools"]) - {"draft"} != set(kv.pools):
            faults.append(f"{case['gpu']} {case['flags']}: {ours} and {kv.pools}, where SGLang has {theirs}")
    assert errors and not faults, "\n".join(faults)
    return f"{len(errors)} cases, of which the worst is {max(errors):.1%} off"

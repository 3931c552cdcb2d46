"""The plugin costs nothing that stock has: SGLang's own resolver, told that it is on a GPU, stock beside plugin.

Public models' configurations are read from ../shared/model-configs beside the checkout, if that is there. One model
of each architecture is tried, or with VERIFY_ALL_ENGINES all of them.
"""

import functools
import itertools
import json
import os
import sys
import tarfile
import unittest
from pathlib import Path

from harness.models import configuration_only
from harness.processes import Process, scratch
from harness.stages import main

PUBLIC_CONFIGS = Path(__file__).resolve().parents[3] / "shared/model-configs/configs.tar.xz"
EVERY_MODEL = bool(os.environ.get("VERIFY_ALL_ENGINES"))
DATA_CENTRE = "H200", "B200"
PLUGINS_OWN = {
    *("enable_cache_report", "enable_hierarchical_cache", "hicache_write_policy", "page_size"),
    *("hybrid_cache_checkpoints_level", "level"),
}
"""All that may differ from stock."""
CODEC, DISK = {"AGINFER_KV_CODEC": "q6"}, {"AGINFER_DISK_TIER": "1"}


@functools.cache
def own_models():
    hybrid = {"model_type": "qwen3_5_text", "head_dim": 256, "num_hidden_layers": 4}
    return {
        "dense": configuration_only("llama", "LlamaForCausalLM"),
        "latent": configuration_only("deepseek_v3", "DeepseekV3ForCausalLM", num_nextn_predict_layers=1),
        "hybrid": configuration_only("qwen3_5", "Qwen3_5ForConditionalGeneration", text_config=hybrid),
        "sliding": configuration_only("gemma3_text", "Gemma3ForCausalLM"),
    }


def public_models():
    if not PUBLIC_CONFIGS.exists():
        return {}
    with tarfile.open(PUBLIC_CONFIGS) as archive:
        archive.extractall(folder := scratch(), filter="data")
    models = {}
    for file in sorted(folder.glob("*/config.json")):
        config = json.loads(file.read_text())
        # The code that this names is not in the archive.
        config.pop("auto_map", None)
        file.write_text(json.dumps(config))
        family = config["architectures"][0], config["model_type"]
        models.setdefault(file.parent.name if EVERY_MODEL else family, file.parent)
    return {model.name: model for model in models.values()}


def eagle(model, topk=1):
    draft = "--speculative-draft-model-path", model, "--speculative-num-steps", 3, "--speculative-num-draft-tokens", 4
    return "--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", topk, *draft


def table_of(models, *, with_trees=True):
    ways = {"plain": lambda _: (), "EAGLE": eagle} | (
        {"EAGLE tree": lambda model: eagle(model, topk=4)} if with_trees else {}
    )
    return {
        (gpu, name, way): (gpu, [model, *flags(model)], {})
        for gpu, (name, model), (way, flags) in itertools.product(DATA_CENTRE, models.items(), ways.items())
    }


@functools.cache
def public_table():
    return table_of(public_models(), with_trees=EVERY_MODEL)


def special_cases():
    dense, draft = own_models()["dense"], {"mtp_t1_residual": True, "block_size": 4}
    dmtp = configuration_only("qwen3", "DFlashDraftModel", dflash_config=draft, num_hidden_layers=1)
    sharing = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64, "num_hidden_layers": 4}
    sharing |= {"kv_sharing_config": {"source_layers_str": "0,0,2,2"}}
    sliding, only_windows = (
        configuration_only("gpt_oss", "GptOssForCausalLM", num_hidden_layers=2, layer_types=["sliding_attention", kind])
        for kind in ("full_attention", "sliding_attention")
    )
    decoding = "--disaggregation-mode", "decode", "--disaggregation-decode-enable-radix-cache"
    explicit = "--attention-backend", "fa3", "--page-size", 64
    return {
        "odd chunks": ("H200", [dense, "--chunked-prefill-size", 10000], CODEC),
        "prime chunks": ("H200", [dense, "--chunked-prefill-size", 10007], {}),
        "no chunks": ("H200", [dense, "--chunked-prefill-size", -1], {}),
        "DMTP": ("H200", [dense, "--speculative-algorithm", "DFLASH", "--speculative-draft-model-path", dmtp], {}),
        "beams": ("H200", [configuration_only("llama", "LlamaForCausalLM", beam_trie_output_head=True)], {}),
        "shared KV": ("H200", [configuration_only("deepseek_v3", "DeepseekV3ForCausalLM", **sharing)], {}),
        "only windows": ("H200", [only_windows], {}),
        "tree beside windows": ("H200", [sliding, *eagle(sliding, topk=4), "--attention-backend", "fa3"], {}),
        "decode server": ("H200", [sliding, *decoding], {}),
        "shared memory": ("GB10", [dense], {}),
        "little memory": ("H200", [dense], {"FREE_GIB": "8"}),
        "adapters": ("H200", [dense, "--lora-paths", f"a={scratch()}"], {}),
        "typed pages": ("H200", [dense, *eagle(dense), *explicit], CODEC),
        "typed tiers": (
            "H200",
            [dense, *explicit, "--load-format", "dummy", "--enable-hierarchical-cache", "--hicache-ratio", 2],
            CODEC,
        ),
        "disk": ("H200", [dense], DISK),
        "codec beside EAGLE": ("H200", [dense, *eagle(dense)], CODEC),
        "codec that saves nothing": ("H200", [dense, "--kv-cache-dtype", "fp8_e4m3"], {"AGINFER_KV_CODEC": "q8"}),
        "codec beside an unknown pool": ("B200", [dense, "--kv-cache-dtype", "mxfp8"], CODEC),
        "codec beside another store": ("H200", [dense, "--hicache-storage-backend", "mooncake"], CODEC),
        "disk beside another store": ("H200", [dense, "--hicache-storage-backend", "mooncake"], DISK),
        "disk with no host tier": ("GB10", [dense], DISK),
    }


@functools.cache
def resolved():
    """For each case, what stock makes of it and what the plugin does."""
    cases, folder = table_of(own_models()) | public_table() | special_cases(), scratch()
    commands = [(gpu, ["--model-path", *map(str, flags)], variables) for gpu, flags, variables in cases.values()]
    (folder / "cases").write_text(json.dumps(commands))
    command = [sys.executable, Path(__file__).with_name("resolve_each.py"), folder / "cases", folder / "results"]
    with Process(command, {"HF_HUB_OFFLINE": "1"}) as process:
        assert process.popen.wait() == 0, process.log
    return dict(zip(cases, json.loads((folder / "results").read_text()), strict=True))


def check_nothing_is_lost(case):
    stock, ours = resolved()[case]
    assert "refusal" not in stock and "refusal" not in ours, (case, stock.get("refusal"), ours.get("refusal"))
    changed = {name: (stock.get(name), ours.get(name)) for name in stock | ours if stock.get(name) != ours.get(name)}
    # What SGLang itself picks for Qwen3.5 once it is told of the cache strategy that it goes on to use.
    if changed.get("attention_backend") == ("triton", "trtllm_mha") and ours["uses_mamba_radix_cache"]:
        del changed["attention_backend"]
    assert changed.keys() <= PLUGINS_OWN, (case, changed)
    assert stock["page_size"] in (1, ours["page_size"]), case
    return ours


def check_table(cases):
    served = [case for case in cases if "refusal" not in resolved()[case][0]]
    for case in served:
        ours = check_nothing_is_lost(case)
        assert ours["page_size"] >= 64 or "does without pages" in ours["level"], (case, ours["level"])
        assert ours["enable_hierarchical_cache"] or "does without a host tier" in ours["level"], (case, ours["level"])
    return served


async def stage_each_kind_of_model_keeps_stocks_backend():
    cases = table_of(own_models())
    assert set(check_table(cases)) >= {case for case in cases if case[2] != "EAGLE tree"}
    for case, expected in {
        ("H200", "dense", "plain"): ("fa3", 64),
        ("H200", "dense", "EAGLE"): ("fa3", 1),
        ("B200", "dense", "EAGLE"): ("trtllm_mha", 64),
        ("B200", "hybrid", "plain"): ("trtllm_mha", 64),
        ("B200", "hybrid", "EAGLE"): ("trtllm_mha", 64),
    }.items():
        ours = resolved()[case][1]
        assert (ours["attention_backend"], ours["page_size"]) == expected and ours["level"].startswith("managed"), case


async def stage_public_models_keep_stocks_backend():
    if not (cases := public_table()):
        raise unittest.SkipTest(f"there is no {PUBLIC_CONFIGS}")
    served = check_table(cases)
    unread = sorted({model for _, model, _ in cases} - {model for _, model, _ in served})
    assert len(served) > len(cases) / 2, unread
    return f"{len(served)} of {len(cases)} cases are served. Stock resolves none of {unread}"


async def stage_no_default_stops_a_start():
    for case, page_size in {"odd chunks": 16, "prime chunks": 1, "no chunks": 64, "adapters": 64}.items():
        ours = check_nothing_is_lost(case)
        assert ours["page_size"] == page_size and ours["level"].startswith("managed"), case
    causes = {"DMTP": "DMTP", "shared KV": "share KV", "shared memory": "shares the host's", "little memory": "reserve"}
    for case, cause in (causes | {"decode server": "decode server", "only windows": "full-attention"}).items():
        ours = check_nothing_is_lost(case)
        assert not ours["enable_hierarchical_cache"] and cause in ours["level"], (case, ours["level"])
    # SGLang's resolver takes larger pages for these, and its allocator or its backend then fails.
    assert [check_nothing_is_lost(case)["page_size"] for case in ("only windows", "tree beside windows")] == [1, 1]
    ours = check_nothing_is_lost("beams")
    assert (ours["page_size"], ours["enable_hierarchical_cache"]) == (1, False) and "beam search" in ours["level"]
    for case in ("typed pages", "typed tiers"):
        ours = check_nothing_is_lost(case)
        assert (ours["attention_backend"], ours["page_size"]) == ("fa3", 64) and ours["level"].startswith("managed")


async def stage_a_codec_or_a_disk_is_given_or_refused_with_the_cause():
    assert resolved()["disk"][1]["hicache_storage_backend"] == "file"
    for case, cause in {
        "codec beside EAGLE": "from fa3 to flashinfer",
        "codec that saves nothing": "saves nothing",
        "codec beside an unknown pool": "mxfp8",
        "codec beside another store": "mooncake",
        "disk beside another store": "mooncake",
        "disk with no host tier": "shares the host's memory",
    }.items():
        refusal = resolved()[case][1].get("refusal", "")
        assert f"there can be no {case.split()[0]}" in refusal and cause in refusal, (case, refusal)


if __name__ == "__main__":
    main(globals())

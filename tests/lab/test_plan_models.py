"""Sizes from a config. The shapes are those of the published models."""

import json

import pytest

from aginfer.lab.plan.cards import find_card
from aginfer.lab.plan.config import parse_config
from aginfer.lab.plan.costs import estimate_costs
from aginfer.lab.plan.errors import PlanError
from aginfer.lab.plan.memory import lay_out
from aginfer.lab.plan.model import Figures, model_of
from aginfer.lab.simulator.hardware import PAGE_TOKENS, Hardware
from aginfer_sglang.codec.layout import Layout, Plane


def shape(model_type, architecture, layers, hidden, heads, kv_heads, width, vocabulary, **others):
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width,
        "vocab_size": vocabulary,
        **others,
    }


def experts(count, used, width, name="num_experts"):
    return {name: count, "num_experts_per_tok": used, "moe_intermediate_size": width}


def linear(value_heads):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16, "head_dim": 256}
    return sizes | {"linear_num_value_heads": value_heads, "full_attention_interval": 4}


FP8 = {"quantization_config": {"quant_method": "fp8"}}
MLA = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
RIG = shape("qwen2", "Qwen2ForCausalLM", 28, 3584, 28, 4, 18_944, 49_152)
LLAMA = shape("llama", "LlamaForCausalLM", 80, 8192, 64, 8, 28_672, 128_256)
DEEPSEEK = shape("deepseek_v3", "DeepseekV3ForCausalLM", 61, 7168, 128, 128, 18_432, 129_280, **MLA, **FP8)
DEEPSEEK |= experts(256, 8, 2048, "n_routed_experts") | {"n_shared_experts": 1, "first_k_dense_replace": 3}
KIMI = DEEPSEEK | {"model_type": "kimi_k2", "num_attention_heads": 64, "num_key_value_heads": 64}
KIMI |= {"n_routed_experts": 384, "first_k_dense_replace": 1, "vocab_size": 163_840}
INDEXER = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
GPT_OSS = shape("gpt_oss", "GptOssForCausalLM", 36, 2880, 64, 8, 2880, 201_088, head_dim=64, sliding_window=128)
GPT_OSS |= {"layer_types": ["sliding_attention", "full_attention"] * 18, "num_local_experts": 128}
GPT_OSS |= {"num_experts_per_tok": 4}
GPT_OSS["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
QWEN3_5 = shape("qwen3_5_moe_text", "", 60, 4096, 32, 2, None, 248_320, shared_expert_intermediate_size=1024)
QWEN3_5 |= experts(512, 10, 1024) | linear(64) | {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 15}
NEMOTRON = shape("nemotron_h", "NemotronHForCausalLM", 52, 2688, 32, 2, 1856, 131_072, head_dim=128)
NEMOTRON |= {"hybrid_override_pattern": "ME" * 23 + "*" * 6, "moe_shared_expert_intermediate_size": 3712}
NEMOTRON |= experts(128, 6, 1856) | {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
KIMI_LINEAR = shape("kimi_linear", "KimiLinearForCausalLM", 27, 2304, 32, 32, 9216, 163_840, **MLA)
KIMI_LINEAR |= experts(256, 8, 1024) | {"q_lora_rank": None, "num_shared_experts": 1, "first_k_dense_replace": 1}
KIMI_LINEAR["linear_attn_config"] = {"num_heads": 32, "head_dim": 128, "full_attn_layers": [*range(4, 25, 4), 27]}
KIMI_LINEAR["linear_attn_config"]["kda_layers"] = [layer for layer in range(1, 27) if layer % 4]
CONFIGS = {
    "nemotron-3-nano": NEMOTRON,
    "kimi-linear": KIMI_LINEAR,
    "llama-70b": LLAMA,
    "qwen2.5-7b": RIG | {"vocab_size": 152_064, "sliding_window": 131_072, "use_sliding_window": False},
    "qwen3-32b": shape("qwen3", "Qwen3ForCausalLM", 64, 5120, 64, 8, 25_600, 151_936, head_dim=128),
    "qwen3-235b": shape("qwen3_moe", "Qwen3MoeForCausalLM", 94, 4096, 64, 4, 12_288, 151_936, head_dim=128)
    | experts(128, 8, 1536),
    "mistral-7b": shape("mistral", "MistralForCausalLM", 32, 4096, 32, 8, 14_336, 32_000, sliding_window=4096),
    "deepseek-v3": DEEPSEEK,
    "deepseek-v3.2": DEEPSEEK | INDEXER | {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]},
    "kimi-k2": KIMI,
    "gpt-oss-120b": GPT_OSS,
    "gemma-3-4b": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": {"model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560}
        | {"intermediate_size": 10_240, "sliding_window": 1024},
    },
    "qwen3-next": shape("qwen3_next", "Qwen3NextForCausalLM", 48, 2048, 16, 2, 5120, 151_936, **linear(32))
    | experts(512, 10, 512)
    | {"shared_expert_intermediate_size": 512},
    "qwen3.5-397b": {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": {name: value for name, value in QWEN3_5.items() if value},
    },
}
H200 = find_card("H200")


def model(config, **figures):
    return model_of(CONFIGS[config] if isinstance(config, str) else config, Figures(**figures))


@pytest.mark.parametrize(
    ("name", "token_bytes", "context_bytes", "level"),
    [
        ("llama-70b", 80 * 8 * 128 * 4, 0, "managed"),
        ("qwen2.5-7b", 28 * 4 * 128 * 4, 0, "managed"),
        ("qwen3-32b", 64 * 8 * 128 * 4, 0, "managed"),
        ("qwen3-235b", 94 * 4 * 128 * 4, 0, "managed"),
        ("mistral-7b", 32 * 8 * 128 * 4, 0, "managed"),
        ("deepseek-v3", 61 * 576 * 2, 0, "managed"),
        ("kimi-k2", 61 * 576 * 2, 0, "managed"),
        ("deepseek-v3.2", 61 * (576 * 2 + 132), 0, "managed"),
        ("gpt-oss-120b", 18 * 8 * 64 * 4, 18 * 8 * 64 * 4 * 128, "managed"),
        ("gemma-3-4b", 5 * 4 * 256 * 4, 29 * 4 * 256 * 4 * 1024, "managed"),
        ("qwen3-next", 12 * 2 * 256 * 4, 36 * (32 * 128 * 128 * 4 + 8192 * 3 * 2), "managed"),
        ("qwen3.5-397b", 15 * 2 * 256 * 4, 45 * (64 * 128 * 128 * 4 + 12_288 * 3 * 2), "managed"),
        ("nemotron-3-nano", 6 * 2 * 128 * 4, 23 * (64 * 64 * 128 * 4 + 6144 * 3 * 2), "managed"),
        ("kimi-linear", 7 * 576 * 2, 20 * (32 * 128 * 128 * 4 + 12_288 * 3 * 2), "managed"),
    ],
)
def test_kv_and_level(name, token_bytes, context_bytes, level):
    found = model(name)
    assert (found.kv.bytes_per_token, found.kv.bytes_per_context) == (token_bytes, context_bytes)
    assert (found.support.level, found.notes) == (level, ())


@pytest.mark.parametrize(
    ("name", "params_b", "active_b", "size_gb"),
    [
        ("llama-70b", 70.6, 68.5, 141),
        ("qwen3-235b", 235, 21, 470),
        ("deepseek-v3", 671, 36, 673),
        ("kimi-k2", 1026, 31, 1029),
        ("gpt-oss-120b", 117, 4.6, 65),
        ("qwen3-next", 80, 3.2, 159),
        ("qwen3.5-397b", 397, 15.3, 793),
        ("nemotron-3-nano", 31.6, 2.9, 63),
    ],
)
def test_weights_are_those_that_the_makers_state(name, params_b, active_b, size_gb):
    """Makers count one or both of the embeddings as active, which a prompt's tokens are not multiplied by."""
    weights = model(name).weights
    found = weights.params / 1e9, weights.active_params / 1e9, weights.size_bytes / 1e9
    assert found == pytest.approx((params_b, active_b, size_gb), rel=0.025)


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.0.self_attn.q_norm"]}, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.125),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 8}}}}, 8),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5),
    ],
)
def test_quantized_weights_leave_the_embeddings_and_the_kv_alone(quantization, bits):
    plain, quantized = model(LLAMA), model(LLAMA | {"quantization_config": quantization})
    embeddings = 2 * 8192 * 128_256
    assert quantized.weights.size_bytes == pytest.approx(plain.weights.active_params * bits / 8 + 2 * embeddings)
    assert quantized.kv == plain.kv


def test_fp8_kv():
    asking = {"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    assert model(LLAMA | asking).kv.bytes_per_token == 80 * 8 * 128 * 2
    assert model("deepseek-v3.2").kv.in_fp8().bytes_per_token == 61 * (656 + 132)


@pytest.mark.parametrize(
    ("name", "tp_size", "copies", "disk_copies"),
    [("llama-70b", 8, 1, 1), ("qwen2.5-7b", 4, 1, 1), ("qwen3-235b", 8, 2, 2), ("deepseek-v3", 8, 8, 1)],
)
def test_eight_gpus_copy_the_heads_that_they_cannot_divide(name, tp_size, copies, disk_copies):
    layout = lay_out(H200, model(name), 8, None)
    size_bytes = layout.model.kv.bytes_per_token
    assert (layout.tp_size, layout.replicas) == (tp_size, 8 // tp_size)
    assert layout.gpu_bytes_per_token * tp_size == copies * size_bytes
    assert layout.disk_bytes_per_token == disk_copies * size_bytes
    hbm_bytes = layout.hbm_tokens * copies * size_bytes + layout.model.weights.size_bytes
    assert 0.85 < hbm_bytes / (tp_size * 141 * 2**30) < 0.92
    assert 700e9 < layout.dram_tokens(1000) * layout.replicas * copies * size_bytes < 760e9


@pytest.mark.parametrize(
    ("attempt", "said"),
    [
        (lambda: lay_out(H200, model("deepseek-v3"), 4, None), "about 673 GB.*more --gpus.*--weights-gb"),
        (lambda: lay_out(H200, model("qwen2.5-7b"), 8, 8), "can be 1, 2, 4"),
        (lambda: lay_out(H200, model("llama-70b"), 8, None).dram_tokens(16), "--ram-gb 16"),
        (lambda: find_card("H100 PCIe", tflops=756), r"H200.*: --gpu-gib \(its memory\), --gpu-tb-per-s [^,]*$"),
        (lambda: model({"model_type": "rwkv"}), "hidden_size.*--kv-bytes-per-token.*--weights-gb.*--active-params-b"),
        (lambda: model(LLAMA | {"mamba_expand": 2}), "mamba_expand.*--kv-bytes-per-token"),
        (lambda: model(LLAMA | {"layer_types": ["conv"] * 80}, weights_gb=1), "'conv'.*--kv-bytes-per-token"),
        (lambda: model(LLAMA | {"layer_types": ["full_attention"]}), "fewer `layer_types`"),
        (lambda: model(LLAMA | {"num_attention_heads": 0}), "bad value.*num_attention_heads"),
        (lambda: model(LLAMA | {"quantization_config": {"quant_method": "new"}}), "Pass --weights-gb"),
    ],
)
def test_a_refusal_names_what_to_pass(attempt, said):
    with pytest.raises(PlanError, match=said):
        attempt()


def test_figures_stand_in_for_an_architecture_and_override_a_config():
    figures = {"kv_bytes_per_token": 5000, "weights_gb": 160, "active_params_b": 13}
    for config in (LLAMA, LLAMA | {"model_type": "deepseek_v4", "compress_ratios": [4, 128]}, {}):
        found = model(config, **figures)
        sizes = found.kv.bytes_per_token, found.weights.size_bytes, found.weights.active_params
        assert sizes == pytest.approx((5000, 160e9, 13e9))
        assert found.support.level == ("managed" if config is LLAMA else "gated")


def test_an_unknown_name_with_the_usual_fields_is_sized_with_a_warning():
    found = model(LLAMA | {"model_type": "alpaca"})
    assert found.kv == model(LLAMA).kv and "--kv-bytes-per-token" in found.notes[0]


def test_a_card_is_found_by_the_name_that_nvidia_smi_gives():
    names = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "h200", "rtx pro 6000"
    assert [find_card(name).name for name in names] == ["H100", "A100", "H200", "RTX-PRO-6000"]


def test_the_costs_of_the_timed_model_are_the_simulators():
    estimate, timed = estimate_costs(lay_out(H200, model(RIG), 1, None), 25_000), Hardware()
    names = [name for name in Hardware.__struct_fields__ if name.startswith(("prefill", "decode", "copy"))]
    assert [getattr(estimate, n) / getattr(timed, n) for n in names] == pytest.approx([1] * 7, rel=0.05)


def test_the_costs_under_triton_are_those_that_were_timed():
    estimate = estimate_costs(lay_out(H200, model(RIG), 1, None, "triton"), 25_000)
    timed = {"prefill_base_s": 0.02, "prefill_token_s": 2.05e-5, "prefill_square_s": 1.54e-9}
    timed |= {"prefill_context_s": 0.7e-6, "decode_base_s": 0.0055, "decode_context_s": 1.9e-8}
    assert {name: getattr(estimate, name) for name in timed} == pytest.approx(timed, rel=0.05)


def test_experts_and_sparse_attention_cost_what_is_used():
    def costs(name, tokens=80_000):
        return estimate_costs(lay_out(H200, model(name), 8, 8), tokens)

    assert costs("qwen3-235b").prefill_token_s < costs("llama-70b").prefill_token_s / 2
    assert costs("qwen3-235b", 4_000_000).decode_base_s < costs("qwen3-235b").decode_base_s / 2
    assert costs("deepseek-v3.2").decode_context_s < costs("deepseek-v3").decode_context_s / 4


@pytest.mark.parametrize(
    ("name", "planes"),
    [
        ("llama-70b", (Plane(8, 128, True), Plane(8, 128, False))),
        ("gpt-oss-120b", (Plane(8, 64, True), Plane(8, 64, False))),
        ("qwen3-next", (Plane(2, 256, True), Plane(2, 256, False))),
        ("deepseek-v3", (Plane(1, 576, True),)),
    ],
)
@pytest.mark.parametrize("bits", [4, 6])
def test_a_codecs_gain_is_that_of_the_plugins_pages(name, planes, bits):
    for kv in (model(name).kv, model(name).kv.in_fp8()):
        gain = Hardware().coded(f"q{bits}", kv.bits, kv.value_tile).host_gain
        assert gain == pytest.approx(Layout(bits, PAGE_TOKENS, 1, planes, kv.bits // 8).gain)


@pytest.mark.parametrize("name", [name for name in CONFIGS if not name.startswith("kimi")])
def test_sglang_finds_the_same_pools_and_heads(name, tmp_path):
    """Kimi's configs need code from their makers."""
    pytest.importorskip("sglang")
    from sglang.srt.configs.model_config import ModelConfig

    from aginfer_sglang.adapter.pool_kinds import foreseen

    unquantized = {field: value for field, value in CONFIGS[name].items() if field != "quantization_config"}
    (tmp_path / "config.json").write_text(json.dumps(unquantized))
    theirs, kv = ModelConfig(str(tmp_path)), model(name).kv
    assert tuple(foreseen({"kv_cache_dtype": "auto", "speculative_algorithm": None}, theirs)) == kv.pools

    layers = len(theirs.full_attention_layer_ids or range(theirs.num_hidden_layers))
    if "state" in kv.pools:
        layers = len(theirs.hf_text_config.full_attention_layer_ids)
    for tp_size in (1, 4, 8):
        if "latent" in kv.pools:
            channels = theirs.kv_lora_rank + theirs.qk_rope_head_dim
        else:
            channels = theirs.get_num_kv_heads(tp_size) * (theirs.head_dim + theirs.v_head_dim)
        assert kv.main_bytes_per_token * kv.copies(tp_size) == 2 * channels * layers * tp_size


def test_a_window_that_no_context_can_outgrow_is_full_attention():
    plain = shape("phi3", "Phi3ForCausalLM", 32, 3072, 24, 8, 8192, 200_064, max_position_embeddings=131_072)
    assert parse_config(plain | {"sliding_window": 262_144}).layers == parse_config(plain).layers == {"full": 32}

"""Sizes and costs from a checkpoint's files. `verify/t38_plan` holds the sizes against SGLang's own formulas."""

from dataclasses import replace

import pytest

from aginfer.lab.plan.cards import find_card
from aginfer.lab.plan.config import parse_config
from aginfer.lab.plan.costs import estimate_costs
from aginfer.lab.plan.deployment import sglang_flags
from aginfer.lab.plan.errors import PlanError
from aginfer.lab.plan.hub import Checkpoint
from aginfer.lab.plan.memory import Layout, lay_out, nodes_of
from aginfer.lab.plan.model import Figures, model_of
from aginfer.lab.simulator.hardware import PAGE_TOKENS, Hardware
from aginfer_sglang.codec import layout as pages
from harness.model_shapes import (
    CODER,
    CONFIGS,
    DEEPSEEK,
    FP8,
    GEMMA_4,
    KIMI,
    LLAMA,
    M3,
    NEMOTRON,
    RIG,
    V4,
    experts,
    shape,
)

H200, B200 = find_card("H200"), find_card("B200")


def model(config, beside=None, stated_gb=None, **figures):
    config = CONFIGS[config] if isinstance(config, str) else config
    return model_of(Checkpoint(config, beside or {}, stated_gb and int(stated_gb * 1e9)), Figures(**figures))


def unsplit(config, card=H200, **options):
    found = model(config) if isinstance(config, str | dict) else config
    return Layout(**{"card": card, "model": found, "kv_bits": found.kv_bits(card)} | options)


def laid_out(config, gpus=8, tp_size=None, card=H200, **options):
    return lay_out(unsplit(config, card, gpus=gpus, nodes=nodes_of(gpus, None), **options), tp_size)


@pytest.mark.parametrize(
    ("name", "token_bytes", "context_bytes"),
    [
        ("llama-70b", 80 * 8 * 128 * 4, 0),
        ("qwen2.5-7b", 28 * 4 * 128 * 4, 0),
        ("qwen3-32b", 64 * 8 * 128 * 4, 0),
        ("qwen3-235b", 94 * 4 * 128 * 4, 0),
        ("mistral-7b", 32 * 8 * 128 * 4, 0),
        ("deepseek-v3", 61 * 576 * 2, 0),
        ("kimi-k2", 61 * 576 * 2, 0),
        ("deepseek-v3.2", 61 * (576 * 2 + 132), 0),
        ("gpt-oss-120b", 18 * 8 * 64 * 4, 18 * 8 * 64 * 4 * 128),
        ("glm-5.2", 78 * 576 * 2 + 21 * 132, 0),
        ("deepseek-v4", 3899, 43 * 585 * 128),
        ("minimax-m3", 60 * 4 * 128 * 4 + 57 * 128 * 2, 0),
        ("gemma-3-4b", 34 * 4 * 256 * 4, 0),
        ("gemma-4", 5 * 2 * 512 * 4, 25 * 8 * 256 * 4 * 1024),
        ("mimo-v2", 8 * 4 * 320 * 2, 40 * 8 * 320 * 2 * 128),
        ("qwen3-next", 12 * 2 * 256 * 4, 36 * (32 * 128 * 128 * 4 + 8192 * 3 * 2)),
        ("qwen3.5-397b", 15 * 2 * 256 * 4, 45 * (64 * 128 * 128 * 4 + 12_288 * 3 * 2)),
        ("nemotron-3-nano", 6 * 2 * 128 * 4, 23 * (64 * 64 * 128 * 4 + 6144 * 3 * 2)),
        ("kimi-linear", 7 * 576 * 2, 20 * (32 * 128 * 128 * 4 + 12_288 * 3 * 2)),
    ],
)
def test_kv(name, token_bytes, context_bytes):
    kv = unsplit(name).kv
    assert (kv.bytes_per_token, kv.bytes_per_context, model(name).notes) == (token_bytes, context_bytes, ())


def test_the_level_follows_the_pools_and_the_parallelism():
    layouts = unsplit("deepseek-v3.2"), unsplit("deepseek-v4"), laid_out("deepseek-v3", attn_dp_size=8)
    assert [each.support.level for each in layouts] == ["managed", "gated", "gated"]


@pytest.mark.parametrize(
    "config",
    [
        LLAMA | {"attn_type_list": [1] * 80},
        {"model_type": "internvl_chat", "llm_config": LLAMA},
        {"model_type": "omni", "thinker_config": {"text_config": LLAMA}},
        LLAMA | {"model_type": "alpaca", "rope_theta": 500_000, "eos_token_id": [1, 2], "hidden_act": "silu"},
    ],
)
def test_another_spelling_of_a_model_has_its_sizes(config):
    found = model(config)
    assert (unsplit(found).kv, found.weights, found.notes) == (unsplit(LLAMA).kv, model(LLAMA).weights, ())


def without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
SAVED_V4 = without(V4, "compress_ratios") | {"compress_rates": RATES, "mlp_layer_types": ["moe"] * 43}
SAVED_V4["layer_types"] = [*["sliding_attention"] * 2, *[*RATES] * 20, "compressed_sparse_attention"]
FULL_HEADS = {f"{layer:02}": {"head_dim": 512, "num_key_value_heads": 2} for layer in range(5, 30, 6)}
SAVED_GEMMA_4 = without(GEMMA_4, "global_head_dim", "num_global_key_value_heads") | {"per_layer_config": FULL_HEADS}
SAVED_M3 = without(M3, "sparse_attention_config") | {"layer_types": ["full_attention"] * 3 + ["minimax_m3_sparse"] * 57}
SAVED_M3 |= {"index_block_size": 128, "index_topk_blocks": 16, "index_local_blocks": 1}
SAVED_M3 |= {"index_head_dim": 128, "index_n_heads": 4}
INTERLEAVED = CODER | {"interleave_moe_layer_step": 2}


@pytest.mark.parametrize(
    ("published", "saved"),
    [
        (V4, SAVED_V4),
        (GEMMA_4, SAVED_GEMMA_4),
        (M3, SAVED_M3),
        (INTERLEAVED, CODER | {"moe_layers": [*range(1, 62, 2)], "attn_temperature_tuning": True}),
        (NEMOTRON, NEMOTRON | {"moe_shared_expert_overlap": True}),
    ],
)
def test_a_config_that_transformers_has_saved_again_keeps_its_sizes(published, saved):
    first, again = laid_out(published, 16), laid_out(saved, 16)
    assert (again.kv, again.hbm_tokens, again.support) == (first.kv, first.hbm_tokens, first.support)
    assert (again.model.weights, again.model.notes) == (first.model.weights, ())


def test_layers_that_were_pruned_have_no_weights_and_keep_their_room_for_kv():
    def block(no_op):
        return {"attention": {"no_op": no_op, "n_heads_in_group": 8}, "ffn": {"no_op": False, "ffn_mult": 5.25}}

    bare = without(LLAMA, "intermediate_size", "num_key_value_heads")
    pruned = model(bare | {"block_configs": [block(False), block(True)] * 40})
    assert unsplit(pruned).kv.bytes_per_token == unsplit(LLAMA).kv.bytes_per_token
    assert pruned.weights.params == model(LLAMA).weights.params - model(LLAMA).weights.attention_params / 2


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
        ("deepseek-v4", 284, 12.7, 157),
        ("gemma-4", 25.2, 3.1, 50.5),
        ("minimax-m3", 427, 23.4, 854),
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
    assert quantized.kv_bits(H200) == 16


NVFP4 = {"quant_algo": "NVFP4"}
EVERY_LAYER = range(61)


@pytest.mark.parametrize(
    "quantization",
    [
        NVFP4 | {"exclude_modules": [f"model.layers.{n}.self_attn*" for n in EVERY_LAYER]},
        NVFP4 | {"ignore": ["language_model.model.layers.*.self_attn.*", "model.visual*", "gate"]},
        {"config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 16}}}, "ignore": ["re:.*self_attn.*"]},
        {"config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 16}, "targets": [r"re:.*\.mlp\..*"]}}},
        {"quantized_layers": {f"layers.{n}.ffn.experts": NVFP4 for n in EVERY_LAYER}},
        {"quantized_layers": {f"model.layers.{n}.block_sparse_moe.experts.7.w1": NVFP4 for n in EVERY_LAYER}},
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {"lm_head": {}, "-:.*attn.*": {}}},
        {"quant_method": "gptq", "bits": 16, "dynamic": {r"+:.*\.mlp\..*": {"bits": 4, "group_size": 32}}},
    ],
)
def test_each_way_to_quantize_the_experts_and_spare_attention(quantization):
    plain, weights = (model(KIMI | {"quantization_config": each}).weights for each in ({}, quantization))
    assert (weights.attention_bytes, weights.expert_bytes) == (plain.attention_bytes, plain.expert_bytes * 4.5 / 16)


def test_layers_are_spared_one_by_one():
    spared = [f"backbone.layers.{n}.mixer.experts*" for n in (1, 3)] + ["backbone.layers.5.*"]
    plain, weights = model(NEMOTRON).weights, model(NEMOTRON, NVFP4 | {"exclude_modules": spared}).weights
    assert weights.expert_bytes == pytest.approx(plain.expert_bytes * (3 + 20 * 4.5 / 16) / 23)


def test_quantization_beside_the_config_counts():
    found = unsplit(model(LLAMA, {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}))
    assert (round(found.model.weights.size_bytes / 1e9), found.kv.bytes_per_token) == (73, 80 * 8 * 128 * 2)


def test_a_wish_for_fp8_kv_is_read_in_either_case_as_sglang_reads_it():
    assert model(LLAMA, {"kv_cache_quant_algo": "fp8"}).kv_bits(H200) == 8


@pytest.mark.parametrize(("kind", "bits"), [("float", 8), ("int", 16)])
def test_compressed_tensors_can_ask_for_fp8_kv(kind, bits):
    quantization = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 8}}}}
    quantization["kv_cache_scheme"] = {"num_bits": 8, "type": kind}
    assert model(LLAMA | {"quantization_config": quantization}).kv_bits(H200) == bits


@pytest.mark.parametrize(
    ("config", "stated_gb", "size_gb", "source"),
    [
        (LLAMA, 40, 40, "stated"),
        (LLAMA | {"quantization_config": {"quant_method": "new"}}, 40, 40, "stated"),
        (LLAMA | {"torch_dtype": "float32"}, 282, 141, "stated"),
        (DEEPSEEK | {"num_nextn_predict_layers": 1}, 689, 678, "stated"),
        (DEEPSEEK, 1369, 673, "counted"),
        (LLAMA, 1e-7, 141, "counted"),
    ],
)
def test_a_stated_size_is_believed_unless_it_cannot_be_true(config, stated_gb, size_gb, source):
    found = model(config, stated_gb=stated_gb)
    assert (round(found.weights.size_bytes / 1e9), found.weights_source) == (size_gb, source)
    assert bool(found.notes) == (source == "counted")


@pytest.mark.parametrize(
    ("name", "tp_size", "copies"),
    [("llama-70b", 8, 1), ("qwen2.5-7b", 4, 1), ("qwen3-235b", 8, 2), ("deepseek-v3", 8, 8)],
)
def test_eight_gpus_copy_the_heads_that_they_cannot_divide_and_a_host_keeps_one_copy(name, tp_size, copies):
    layout = laid_out(name)
    assert (layout.tp_size, layout.schedulers, layout.host_gain("none")) == (tp_size, 8 // tp_size, copies)
    assert 700e9 < layout.dram_tokens(1000) * layout.schedulers * copies * layout.kv.bytes_per_token < 760e9


def test_the_host_gains_only_what_is_shared_or_coded():
    exact = laid_out("llama-70b").host_gain("exact")
    assert exact == pytest.approx(1.3, abs=0.02)
    assert laid_out(LLAMA | {"torch_dtype": "float16"}).host_gain("exact") == 1
    assert laid_out("llama-70b", kv_bits=8).host_gain("exact") == 1
    assert laid_out("deepseek-v3", attn_dp_size=8).host_gain("exact") == pytest.approx(exact)
    assert laid_out("deepseek-v3", 16, 16).host_gain("none") == laid_out("deepseek-v4", tp_size=8).host_gain("q6") == 8
    assert laid_out("qwen3.5-397b").host_gain("none") == pytest.approx(1.9 / (1 / 4 + 0.9))
    assert laid_out("mimo-v2", tp_size=8).host_gain("none") == 1
    assert 8 < laid_out("glm-5.2").host_gain("exact") < 8 * exact


def test_gpus_come_eight_to_a_machine_and_a_replica_spans_machines_only_if_it_must():
    assert [nodes_of(gpus, None) for gpus in (1, 8, 12, 32)] == [1, 1, 2, 4] and nodes_of(32, 2) == 2
    small, large = laid_out("llama-70b", 32), laid_out(KIMI | {"quantization_config": {}}, 32)
    assert (small.tp_size, small.dram_tokens(1000)) == (8, laid_out("llama-70b").dram_tokens(1000))
    assert list(sglang_flags(small, None)) == ["--tp-size=8"] and "--nnodes=4" in sglang_flags(large, None)
    assert estimate_costs(laid_out("llama-70b", 16, 16), 1e4).decode_base_s > estimate_costs(small, 1e4).decode_base_s


def test_blackwell_pads_each_gpus_slice_of_an_expert():
    assert [laid_out(CODER, card=card).expert_padding for card in (H200, B200)] == [1, 384 / 320]
    assert laid_out(CODER, card=B200).hbm_tokens < 0.6 * laid_out(CODER, card=replace(B200, capability=90)).hbm_tokens


def test_experts_that_cannot_be_cut_are_dealt_out_whole():
    in_blocks = {"quantization_config": FP8["quantization_config"] | {"weight_block_size": [128, 128]}}
    layouts = (laid_out(CODER | in_blocks | experts(160, 8, width)) for width in (2560, 2048))
    assert ["--ep-size=8" in sglang_flags(each, None) for each in layouts] == [True, False]


@pytest.mark.parametrize("card", [H200, B200])
def test_gemma_3_keeps_sglangs_own_backend(card):
    layout = laid_out("gemma-3-4b", 1, card=card)
    assert not list(sglang_flags(layout, None)) and ("window" in layout.kv.pools) == (card is B200)


ONLY_KV, ONLY_WEIGHTS = r"Pass --kv-bytes-per-token \([^(]*$", r"Pass --weights-gb \([^(]*$"


@pytest.mark.parametrize(
    ("attempt", "said"),
    [
        (lambda: laid_out("deepseek-v3", 4), "about 673 GB.*more --gpus.*--weights-gb"),
        (lambda: laid_out("deepseek-v3", 8, 4), "a larger --tp-size"),
        (lambda: laid_out("deepseek-v3", 4, 4), "more --gpus"),
        (lambda: laid_out("llama-70b", 7), "divides both the 7 GPUs and the model's heads. Pass another number"),
        (lambda: laid_out(model(LLAMA, kv_bytes_per_token=10**9)), "only 930 tokens of 1,000,000,000 bytes"),
        (lambda: laid_out("qwen2.5-7b", 8, 8), "can be 1, 2, 4"),
        (lambda: laid_out("deepseek-v3", attn_dp_size=3), "--attn-dp-size must divide"),
        (lambda: laid_out("llama-70b").dram_tokens(16), "--ram-gb 16"),
        (lambda: nodes_of(8, 3), "--nodes 3 must divide --gpus 8"),
        (lambda: find_card("H100 PCIe", tflops=756), r"H200.*: --gpu-gib \(its memory\), --gpu-tb-per-s [^,]*$"),
        (lambda: model({"model_type": "rwkv"}), "hidden_size.*--kv-bytes-per-token.*--weights-gb"),
        (lambda: model({"model_type": "rwkv"}, stated_gb=14), ONLY_KV),
        (lambda: model(LLAMA | {"mamba_d_ssm": 2}), f"mamba_d_ssm.*{ONLY_KV}"),
        (lambda: model(LLAMA | {"mamba_d_state": 16, "attn_layer_period": 8}), f"recurrent layers.*{ONLY_KV}"),
        (lambda: model(SAVED_GEMMA_4 | {"per_layer_config": without(FULL_HEADS, "05")}), f"per_layer.*{ONLY_KV}"),
        (lambda: model(SAVED_V4 | {"layer_types": ["conv"] * 43}), f"'conv'.*{ONLY_KV}"),
        (lambda: model(LLAMA | {"attn_type_list": [0, 1] * 40}), f"attn_type_list.*{ONLY_KV}"),
        (lambda: model(LLAMA | {"layer_types": ["conv"] * 80}), f"'conv'.*{ONLY_KV}"),
        (lambda: model(LLAMA | {"quantization_config": {"quant_method": "new"}}), ONLY_WEIGHTS),
        (lambda: model(LLAMA, {"quant_algo": "FP8", "ignore": ["re:("]}), ONLY_WEIGHTS),
        (lambda: model(LLAMA | {"layer_types": ["full_attention"]}), "fewer `layer_types`"),
        (lambda: model(LLAMA | {"num_attention_heads": 0}), "bad value.*num_attention_heads"),
    ],
)
def test_a_refusal_names_what_to_pass(attempt, said):
    with pytest.raises(PlanError, match=said):
        attempt()


@pytest.mark.parametrize("config", [LLAMA, LLAMA | {"layer_types": ["conv"] * 80}, {}])
def test_figures_stand_in_for_an_architecture_and_override_a_config(config):
    found = laid_out(model(config, kv_bytes_per_token=5000, weights_gb=160, active_params_b=13))
    sizes = found.kv.bytes_per_token, found.model.weights.size_bytes, found.model.weights.active_params
    assert sizes == pytest.approx((5000, 160e9, 13e9)) and replace(found, kv_bits=8).kv.bytes_per_token == 2500
    assert found.support.level == ("managed" if config is LLAMA else "gated")


def test_a_field_that_is_not_understood_and_could_change_a_size_gets_a_note():
    [note] = model(LLAMA | {"num_loops": 2, "new_pattern": "LLG", "new_eps": 1e-6, "new_part": False}).notes
    assert ": num_loops, new_pattern. " in note
    assert not model(LLAMA | {"transformers.js_config": {"dtype": "q4"}}).notes


def test_a_list_of_modules_that_is_not_understood_gets_a_note_if_the_weights_were_counted():
    config = LLAMA | {"quantization_config": {"bits": 4, "extra_config": {"model.layers.0": {"bits": 16}}}}
    [note] = model(config).notes
    assert ": extra_config. " in note and not model(config, stated_gb=40).notes


def test_a_card_is_found_by_the_name_that_nvidia_smi_gives():
    names = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "h200", "NVIDIA RTX PRO 6000 Blackwell Server Edition"
    assert [find_card(name).name for name in names] == ["H100", "A100", "H200", "RTX-PRO-6000"]


def test_the_costs_of_the_timed_model_are_the_simulators():
    estimate, timed = estimate_costs(unsplit(RIG), 25_000), Hardware()
    names = [name for name in Hardware.__struct_fields__ if name.startswith(("prefill", "decode", "copy"))]
    assert [getattr(estimate, n) / getattr(timed, n) for n in names] == pytest.approx([1] * 7, rel=0.05)


def test_the_costs_under_triton_are_those_that_were_timed():
    estimate = estimate_costs(unsplit(RIG, attention_backend="triton"), 25_000)
    timed = {"prefill_base_s": 0.02, "prefill_token_s": 2.05e-5, "prefill_square_s": 1.54e-9}
    timed |= {"prefill_context_s": 0.7e-6, "decode_base_s": 0.0055, "decode_context_s": 1.9e-8}
    assert {name: getattr(estimate, name) for name in timed} == pytest.approx(timed, rel=0.05)


def test_experts_and_sparse_attention_cost_what_is_used():
    def costs(name, tokens=80_000):
        return estimate_costs(laid_out(name, 8, 8), tokens)

    assert costs("qwen3-235b").prefill_token_s < costs("llama-70b").prefill_token_s / 2
    assert costs("qwen3-235b", 4_000_000).decode_base_s < costs("qwen3-235b").decode_base_s / 1.5
    # Contexts so long that what each request costs besides them does not count.
    assert costs("deepseek-v3.2", 1e7).decode_context_s < costs("deepseek-v3", 1e7).decode_context_s / 4


def test_speculation_speeds_decoding_by_less_than_it_accepts_and_takes_room():
    plain, speculating = laid_out("glm-5.2"), laid_out("glm-5.2", accept_length=3)
    steps_s = [estimate_costs(each, 80_000).decode_step_s(240_000) for each in (plain, speculating)]
    assert 1.2 < steps_s[0] / steps_s[1] < 3 and speculating.hbm_tokens < plain.hbm_tokens


def test_data_parallel_attention_holds_more_tokens_and_prefills_slower():
    together, apart = laid_out("deepseek-v3"), laid_out("deepseek-v3", attn_dp_size=8)
    assert 2 * together.hbm_tokens < apart.schedulers * apart.hbm_tokens < 8 * together.hbm_tokens
    assert estimate_costs(apart, 1e4).prefill_square_s > 8 * estimate_costs(together, 1e4).prefill_square_s


@pytest.mark.parametrize(
    ("name", "planes"),
    [
        ("llama-70b", (pages.Plane(8, 128, True), pages.Plane(8, 128, False))),
        ("gpt-oss-120b", (pages.Plane(8, 64, True), pages.Plane(8, 64, False))),
        ("qwen3-next", (pages.Plane(2, 256, True), pages.Plane(2, 256, False))),
        ("deepseek-v3", (pages.Plane(1, 576, True),)),
    ],
)
@pytest.mark.parametrize("bits", [4, 6])
def test_a_codecs_gain_is_that_of_the_plugins_pages(name, planes, bits):
    for kv in (unsplit(name, kv_bits=each).kv for each in (16, 8)):
        theirs = pages.Layout(bits, PAGE_TOKENS, 1, planes, kv.bits // 8)
        assert kv.gain(kv.parts[0], f"q{bits}") == pytest.approx(theirs.gain)


def test_a_window_that_no_context_can_outgrow_is_full_attention():
    plain = shape("phi3", "Phi3ForCausalLM", 32, 3072, 24, 8, 8192, 200_064, max_position_embeddings=131_072)
    assert parse_config(plain | {"sliding_window": 262_144}).layers == parse_config(plain).layers == {"full": 32}

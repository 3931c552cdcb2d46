"""A config for each kind of model that `aginfer plan` sizes, with the shapes of a published one."""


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


FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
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
KIMI_LINEAR["linear_attn_config"]["short_conv_kernel_size"] = 4
KIMI_LINEAR["linear_attn_config"]["kda_layers"] = [layer for layer in range(1, 27) if layer % 4]
VISION = {"depth": 27, "hidden_size": 1152}
GLM = DEEPSEEK | INDEXER | {"model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"], "index_n_heads": 32}
GLM |= {"num_hidden_layers": 78, "hidden_size": 6144, "num_attention_heads": 64, "num_key_value_heads": 64}
GLM |= {"index_topk_freq": 4, "index_skip_topk_offset": 3, "num_nextn_predict_layers": 1}
V4 = shape("deepseek_v4", "DeepseekV4ForCausalLM", 43, 4096, 64, 1, None, 129_280, head_dim=512, **INDEXER, **FP8)
V4 |= experts(256, 6, 2048, "n_routed_experts") | {"n_shared_experts": 1, "expert_dtype": "fp4", "sliding_window": 128}
V4 |= {"q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8, "qk_rope_head_dim": 64, "num_nextn_predict_layers": 1}
V4 |= {"compress_ratios": [0, 0, *[4, 128] * 20, 4, 0]}
GEMMA_4 = shape("gemma4_text", "", 30, 2816, 16, 8, 2112, 262_144, head_dim=256, sliding_window=1024)
GEMMA_4 |= {"global_head_dim": 512, "num_global_key_value_heads": 2, "attention_k_eq_v": True, "enable_moe_block": True}
GEMMA_4 |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704, "tie_word_embeddings": True}
GEMMA_4 |= {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5}
SPARSE = [0] * 3 + [1] * 57
M3 = shape("minimax_m2", "MiniMaxM3SparseForCausalLM", 60, 6144, 64, 4, 3072, 200_064, head_dim=128)
M3 |= experts(128, 4, 3072, "num_local_experts") | {"moe_layer_freq": SPARSE, "n_shared_experts": 1}
M3["dense_intermediate_size"] = 12_288
M3["sparse_attention_config"] = {
    "sparse_attention_freq": SPARSE,
    "sparse_disable_index_value": SPARSE,
    "sparse_index_dim": 128,
    "sparse_num_index_heads": 4,
    "sparse_topk_blocks": 16,
    "sparse_block_size": 128,
}
MIMO = shape("mimo_v2_flash", "MiMoV2FlashForCausalLM", 48, 4096, 64, 4, 16_384, 152_576, head_dim=192, v_head_dim=128)
MIMO |= {"swa_num_key_value_heads": 8, "swa_head_dim": 192, "swa_v_head_dim": 128, "sliding_window": 128, **FP8}
MIMO |= {"hybrid_layer_pattern": [1, 1, 1, 1, 1, 0] * 8} | experts(256, 8, 2048, "n_routed_experts")
CODER = shape("qwen3_moe", "Qwen3MoeForCausalLM", 62, 6144, 96, 8, 8192, 151_936, head_dim=128) | experts(160, 8, 2560)


def nested(model_type, architecture, text, **others):
    text = {name: value for name, value in text.items() if value and name != "architectures"}
    return {"model_type": model_type, "architectures": [architecture], "text_config": text, **others}


CONFIGS = {
    "glm-5.2": GLM,
    "deepseek-v4": {name: value for name, value in V4.items() if value is not None},
    "gemma-4": nested(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        GEMMA_4,
        vision_config={"num_hidden_layers": 27, "hidden_size": 1152},
    ),
    "minimax-m3": M3,
    "mimo-v2": MIMO,
    "qwen3-480b": CODER,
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
    "qwen3.5-397b": nested("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", QWEN3_5, vision_config=VISION),
}

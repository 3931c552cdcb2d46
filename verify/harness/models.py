"""Small random models, whose answers change with any change to their KV."""

import functools
import hashlib
import inspect
import json
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from safetensors.numpy import load_file, save_file

from harness.processes import Process, scratch

TOKENIZER = os.environ.get("VERIFY_TOKENIZER", "HuggingFaceTB/SmolLM2-135M-Instruct")
_KEPT = Path(sys.prefix, "random-models")
_SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
WINDOW_TOKENS = 128
_SLIDING = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW_TOKENS,
    "initializer_range": 0.15,
}
# SGLang's OLMo 3 uses this whatever the configuration says.
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_TOOLS_AND_OPTIONS = (
    "{{ persona or '' }}{{ reasoning_effort or '' }}{{ tools | tojson if tools else '' }}"
    "{% for turn in messages %}{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{% endfor %}"
)
"""What a large model's template shows of a request, and this tokenizer's does not. Plain chats are unchanged."""
_EXPERTS = {"num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
_LATENT = {
    **_SMALL,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 2,
    "moe_layer_freq": 1,
    "initializer_range": 0.2,
}
_LINEAR = {
    **_SMALL,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "full_attention_interval": 2,
}
_WIDE = {
    "model_type": "qwen2",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 28,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "initializer_range": 0.06,
}
"""As much KV a token as a 7B model has, so that copies on a GPU take real time."""
_SHAPES = {
    "deepseek_v3": _LATENT | {"model_type": "deepseek_v3"},
    "qwen3_5": _LINEAR | {"model_type": "qwen3_5_text"},
    "llama": _SMALL | {"model_type": "llama", "num_key_value_heads": 2, "initializer_range": 0.3},
    # With one KV head, all tensor-parallel ranks hold the same KV.
    "llama_one_head": _SMALL | {"model_type": "llama", "num_key_value_heads": 1, "initializer_range": 0.3},
    "qwen3_5_one_head": _LINEAR | {"model_type": "qwen3_5_text", "num_key_value_heads": 1},
    # Its prefill takes long enough to be timed on a busy host, and longer than a trip to disk.
    "heavy": _SMALL
    | {"model_type": "llama", "num_key_value_heads": 2, "initializer_range": 0.3, "intermediate_size": 16384},
    "gpt_neox": _SMALL | {"model_type": "gpt_neox", "initializer_range": 0.3},
    "olmo3": _SLIDING | {"model_type": "olmo3", "rope_parameters": dict.fromkeys(_SLIDING["layer_types"], _ROPE)},
    "gpt_oss": _SLIDING | _EXPERTS | {"model_type": "gpt_oss", "head_dim": 64, "dtype": "bfloat16"},
    "wide_kv": _WIDE,
    "wide_one_head": _WIDE | {"num_key_value_heads": 1},
}


@functools.cache
def random_model(shape="llama", seed=0):
    """A copy of this process's own. The original is kept between runs, since it takes as long as an engine to make."""
    recipe = _SHAPES[shape], seed, TOKENIZER, _TOOLS_AND_OPTIONS, inspect.getsource(_build), version("transformers")
    original = _KEPT / hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]
    with FileLock(f"{original}.lock"):
        if not original.exists():
            with Process([sys.executable, "-m", "harness.models", shape, seed, f"{original}.new"]) as process:
                assert process.popen.wait() == 0
            os.rename(f"{original}.new", original)
    return shutil.copytree(original, scratch(), dirs_exist_ok=True)


@functools.cache
def with_a_bad_tensor():
    """A checkpoint of which the random Llama loads a part, and then fails."""
    folder = configuration_of(random_model())
    tensors = load_file(random_model(seed=1) / "model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"][:-1]}, folder / "model.safetensors")
    return folder


def configuration_only(model_type, architecture, **fields):
    """A model with no weights, so that whatever is said of it is said before they load."""
    folder = scratch()
    (folder / "config.json").write_text(
        json.dumps({"model_type": model_type, "architectures": [architecture]} | fields)
    )
    return folder


def configuration_of(model, **changes):
    folder = scratch()
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))
    return folder


def _build(shape, seed, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(int(seed))
    common = {"vocab_size": 49152, "max_position_embeddings": 8192, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(**common | _SHAPES[shape], tie_word_embeddings=False)
    # SGLang reads some fields that transformers drops.
    config.update({name: value for name, value in _SHAPES[shape].items() if not hasattr(config, name)})
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.chat_template = _TOOLS_AND_OPTIONS + tokenizer.chat_template
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    _build(*sys.argv[1:])

"""Random LoRA adapters for the random Llama."""

import json

import numpy as np
from safetensors.numpy import save_file

_RANK, _HIDDEN, _LAYERS = 8, 64, 2
_WIDTHS = {"q_proj": 64, "k_proj": 32, "v_proj": 32}


def train_adapter(folder, seed):
    rng, tensors = np.random.default_rng(seed), {}
    for layer in range(_LAYERS):
        for module, width in _WIDTHS.items():
            for matrix, shape in (("A", (_RANK, _HIDDEN)), ("B", (width, _RANK))):
                name = f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{matrix}.weight"
                tensors[name] = rng.normal(0, 0.3, shape).astype(np.float32)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": list(_WIDTHS)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder

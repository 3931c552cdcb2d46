"""Small random models, whose answers change with any change to their KV."""

import functools
import os
import sys

from harness.processes import Process, scratch

TOKENIZER = os.environ.get("VERIFY_TOKENIZER", "HuggingFaceTB/SmolLM2-135M-Instruct")
_SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHAPES = {
    "llama": _SMALL | {"model_type": "llama", "num_key_value_heads": 2, "initializer_range": 0.3},
    "gpt_neox": _SMALL | {"model_type": "gpt_neox", "initializer_range": 0.3},
    # As much KV a token as a 7B model has, so that copies on a GPU take real time.
    "wide_kv": {
        "model_type": "qwen2",
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_hidden_layers": 28,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "initializer_range": 0.06,
        "max_position_embeddings": 65536,
    },
}


@functools.cache
def random_model(shape="llama", seed=0):
    folder = scratch()
    here = os.path.dirname(os.path.dirname(__file__))
    with Process([sys.executable, "-m", "harness.models", shape, seed, folder], cwd=here) as process:
        assert process.popen.wait() == 0
    return folder


def _build(shape, seed, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(int(seed))
    common = {"vocab_size": 49152, "max_position_embeddings": 8192, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(**common | _SHAPES[shape], tie_word_embeddings=False)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


if __name__ == "__main__":
    _build(*sys.argv[1:])

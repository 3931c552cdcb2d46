"""`python -m aginfer_sglang MODEL [SGLANG_FLAGS]`: what `aginfer engine` turns into."""

import os
import sys

from aginfer_sglang import cpu


def main(model: str, *flags: str) -> None:
    from huggingface_hub import snapshot_download
    from sglang.cli.main import main as sglang

    path = model
    if cpu.is_selected() and not os.path.isdir(model):
        # Given a name, each of SGLang's processes would ask the hub again, with slow retries.
        path = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"])
    sys.argv = ["sglang", "serve", "--model-path", path, "--served-model-name", model, *flags]
    sglang()


if __name__ == "__main__":
    main(*sys.argv[1:])

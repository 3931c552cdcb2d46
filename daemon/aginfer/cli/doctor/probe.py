"""Run as a subprocess: imports what the engine will, and prints what torch sees as JSON."""

import importlib
import json
import sys


def main(gpu: bool) -> None:
    import torch

    for module in ("torchvision", "transformers", "sglang", *(["triton"] if gpu else [])):
        importlib.import_module(module)
    facts = {"version": torch.__version__, "cuda": torch.version.cuda}
    if gpu and torch.cuda.is_available():
        devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        facts["architectures"] = torch.cuda.get_arch_list()
        facts["gpus"] = [
            {"name": d.name, "sm": d.major * 10 + d.minor, "memory_bytes": d.total_memory} for d in devices
        ]
    print(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1] == "gpu")

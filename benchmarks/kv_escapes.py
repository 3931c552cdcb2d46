"""How near a real model's pages come to overflowing the exact codec, on several kinds of text. It needs no GPU.

Each cell is the escapes of a page as a share of its reserve. A page overflows above 100%. The last columns code each KV
head apart, as ranks with one head each do, and pages of 16 tokens.
"""

import argparse
import base64
import inspect
import json
import random
from pydoc_data.topics import topics

import torch
from transformers import AutoModel, AutoTokenizer

from aginfer.cli.launch.engine import DEFAULT_MODEL
from aginfer_sglang.codec.layout import ExactLayout
from aginfer_sglang.codec.reference import ExactReference, escape_counts

PAGE, REPEATED_TOKENS = 64, 100


def texts(rng: random.Random) -> dict[str, str]:
    calls = [{"id": rng.getrandbits(32), "name": "read_file", "path": f"src/{name}.py", "ok": True} for name in topics]
    log = "12:{:02}:{:02} INFO worker-{} GET /v1/items/{} 200\n"
    return {
        "Python": inspect.getsource(argparse),
        "Prose": "\n".join(topics.values()),
        "JSON": json.dumps(calls * 10, indent=2),
        "Logs": "".join(log.format(*(rng.randrange(60) for _ in range(4))) for _ in range(1000)),
        "Base64": base64.b64encode(rng.randbytes(20_000)).decode(),
        "Random Chinese characters": "".join(chr(rng.randrange(0x4E00, 0x9FA5)) for _ in range(10_000)),
        "Long runs": "".join(rng.choice(["=", " ", "0", "0, ", "\n", "a "]) * rng.randrange(2000) for _ in range(500)),
    }


def kv_of(model, ids: list[int]) -> torch.Tensor:
    """By plane, layer, token, head and channel."""
    with torch.no_grad():
        layers = model(torch.tensor([ids]), use_cache=True).past_key_values.layers
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers], dim=1).transpose(2, 3)


def shares(kv: torch.Tensor, page_size: int) -> torch.Tensor:
    """For each page. Those that fit are also checked to come back."""
    rows = kv.flatten(3).contiguous()
    layout, slots = ExactLayout(page_size, kv.shape[1], (rows.shape[3],) * 2, 2), torch.arange(kv.shape[2])
    host, back = torch.empty(len(slots) // page_size, layout.page_bytes, dtype=torch.uint8), torch.empty_like(rows)
    ExactReference(layout, rows, host).encode(slots, slots)
    ExactReference(layout, back, host).decode(range(layout.layers), slots, slots)
    found = escape_counts(layout, host, slots) / layout.reserve
    fits = (found <= 1).repeat_interleave(page_size)
    assert back.view(torch.int16)[:, :, fits].equal(rows.view(torch.int16)[:, :, fits])
    return found


def report(name: str, prompts: list[torch.Tensor]) -> None:
    whole = torch.stack([shares(kv, PAGE) for kv in prompts])
    by_head = torch.cat([shares(head, PAGE) for kv in prompts for head in kv.split(1, dim=3)])
    small = torch.cat([shares(kv, 16) for kv in prompts])
    overflows = sum(int((each > 1).sum()) for each in (whole, by_head, small))
    cells = (f"{share:.1%}" for share in (whole.mean(), whole[:, 0].max(), whole.max(), by_head.max(), small.max()))
    print(f"| {name} | {whole.numel()} | {' | '.join(cells)} | {overflows} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pages", type=int, default=64, help="the length of a prompt")
    options, rng = parser.parse_args(), random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModel.from_pretrained(options.model, dtype=torch.bfloat16)
    print("| Text | Pages | Mean | First page | Worst page | Worst with one head | Worst of 16 tokens | Overflows |")
    for name, text in texts(rng).items():
        ids = [tokenizer.bos_token_id, *tokenizer.encode(text, verbose=False)]
        report(name, [kv_of(model, ids[: options.pages * PAGE])])
    pages = [
        [tokenizer.bos_token_id, *[each] * (PAGE - 1)] for each in rng.sample(range(len(tokenizer)), REPEATED_TOKENS)
    ]
    report("A first page of one token", [kv_of(model, ids) for ids in pages])


if __name__ == "__main__":
    main()

"""A round trip through the exact kernels, on the device that is to use them.

It runs in a process of its own. A kernel that faults ruins its process's use of the GPU, and a compiler may crash or
hang, and none of that may stop an engine that could serve with plain pages.
"""

import functools
import subprocess
import sys

import msgspec
import torch
from torch import Tensor

from aginfer_sglang.codec.kernels.exact import ExactKernels
from aginfer_sglang.codec.layout import ExactLayout
from aginfer_sglang.codec.reference import escape_counts

_TIMEOUT_S = 180
_PATTERNS = 2**16


@functools.cache
def failure(layout: ExactLayout, device: str) -> str | None:
    """What went wrong, if anything did. Triton's cache keeps the compiled kernels for the caller."""
    command = [sys.executable, "-m", __name__, msgspec.json.encode(layout).decode(), device]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        return type(error).__name__
    last_line = done.stdout.strip().rpartition("\n")[2]
    return (last_line or f"exit status {done.returncode}") if done.returncode else None


def sample_pages(layout: ExactLayout) -> Tensor:
    """By page, token and channel of all layers: every pattern, then escapes in plenty, then a page that overflows."""
    shape = layout.page_size, layout.numbers // layout.page_size
    count = -(-_PATTERNS // layout.numbers) * layout.numbers
    # Patterns that follow each other share a channel, so none of them escapes.
    patterns = torch.arange(count).short().view(-1, *shape[::-1]).mT
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(_PATTERNS, shape, generator=generator).short()
    ordinary = (noise & ~(255 << 7) | (127 + (noise >> 7 & 7)) << 7).flatten()
    ordinary[torch.randint(layout.numbers, (layout.reserve,), generator=generator)] &= ~(0b11100000 << 7)
    return torch.cat([patterns, ordinary.view(1, *shape), noise[None]])


def round_trip(layout: ExactLayout, device: torch.device) -> None:
    pages = sample_pages(layout).to(device)
    rows = pages.flatten(0, 1).split(layout.widths * layout.layers, dim=1)
    # The pool's first half goes out, and comes back as its second.
    pool = [torch.cat([each, torch.zeros_like(each)]) for each in rows]
    host = torch.zeros(len(pages), layout.page_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    planes = len(layout.widths)
    codec = ExactKernels(layout, [pool[plane::planes] for plane in range(planes)], host)

    sources, targets = torch.arange(len(pool[0]), device=device).chunk(2)
    host_slots = sources.view(len(pages), -1).flip(0).flatten()
    codec.encode(sources, host_slots.cpu())
    for layers in (range(1), range(1, layout.layers)):
        codec.decode(layers, targets, host_slots)
    before, after = torch.cat(pool, dim=1).view(2, *pages.shape)
    if not (before.equal(pages) and after[:-1].equal(pages[:-1])):
        raise ValueError("a page came back changed")
    if (escape_counts(layout, host, host_slots) > layout.reserve).tolist() != [False] * (len(pages) - 1) + [True]:
        raise ValueError("an overflow was miscounted")


def main(layout: str, device: str) -> None:
    try:
        if device.startswith("cuda"):
            torch.cuda.set_device(device)
        round_trip(msgspec.json.decode(layout, type=ExactLayout), torch.device(device))
    except Exception as error:
        print(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])

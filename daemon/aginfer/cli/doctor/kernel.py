"""Run as a subprocess: compiles a small Triton kernel, runs it, and checks the result."""

import sys

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def double(source, target, size: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.arange(0, size)
    tl.store(target + offsets, tl.load(source + offsets) * 2)


def main(device: str) -> None:
    import torch

    source = torch.arange(128, dtype=torch.float32, device=device)
    target = torch.zeros_like(source)
    double[(1,)](source, target, len(source))
    if not torch.equal(target, source * 2):
        sys.exit("the kernel gave a wrong result")


if __name__ == "__main__":
    main(sys.argv[1])

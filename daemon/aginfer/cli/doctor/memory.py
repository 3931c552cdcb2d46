"""Whether the DRAM tier fits in host memory, by the engine's own rule: every rank on the host gets an equal share."""

import argparse
import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from aginfer.cli.doctor.finding import Finding

_KV_SHARE_OF_GPU = 0.6
"""A guess, since the true share depends on the model's weights."""
_SLACK = 0.05
"""What SGLang leaves unused of a budget that it shrinks a pool to."""


def available_bytes() -> int:
    """An upper bound, so that no start is refused wrongly: a control group counts by its limit, not its use."""
    free_kib = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]
    return min([int(free_kib) << 10, *_cgroup_limits()])


def check_memory(flags: Sequence[str], free_bytes: int, gpu_bytes: int = 0, *, gpu: bool = True) -> Finding:
    """`gpu_bytes` is the memory of one GPU, where that is known."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--hicache-size", type=float, default=0)
    parser.add_argument("--hicache-ratio", type=float)
    parser.add_argument("--hicache-host-memory-fraction", type=float, default=0.8)
    parser.add_argument("--tp-size", "--tp", "--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--dp-size", "--dp", "--data-parallel-size", type=int, default=1)
    parser.add_argument("--nnodes", type=int, default=1)
    try:
        options, _ = parser.parse_known_args(flags)
    except argparse.ArgumentError as error:
        return Finding("FAIL", "memory", str(error), "correct that flag", is_certain=False)
    ranks = max(1, options.tp_size * options.dp_size // max(1, options.nnodes))
    reserve_gib = 10 if gpu else 1  # What SGLang refuses to allocate from.
    room_gb = max(0, free_bytes - (reserve_gib << 30)) / 1e9
    room = f"{room_gb:.1f} GB of host memory is free beyond SGLang's reserve of {reserve_gib} GiB"
    more = "free some memory, or raise the container's limit"

    if (wanted_gb := options.hicache_size * ranks) > room_gb:
        fix = f"pass --hicache-size {int(room_gb / ranks)} or less, or {more}" if room_gb >= ranks else more
        return Finding("FAIL", "memory", f"the DRAM tier needs {wanted_gb:g} GB, and only {room}", fix)
    if not room_gb:
        cause = f"the DRAM tier has no room: {free_bytes / 1e9:.1f} GB is free, and SGLang keeps {reserve_gib} GiB"
        return Finding("FAIL", "memory", cause, more, is_certain=False)
    likely_gb = (options.hicache_ratio or 2.0) * _KV_SHARE_OF_GPU * gpu_bytes * ranks / 1e9
    most_gb = room_gb if options.hicache_ratio else room_gb * options.hicache_host_memory_fraction * (1 - _SLACK)
    if not wanted_gb and likely_gb > most_gb:
        result = "may not fit" if options.hicache_ratio else f"will be shrunk to about {most_gb:.0f} GB"
        cause = f"the DRAM tier, of about {likely_gb:.0f} GB, {result}: {room}"
        return Finding("warn", "memory", cause, f"size it with --hicache-size, or {more}")
    return Finding("ok", "memory", room)


def _cgroup_limits() -> Iterator[int]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):
                    yield int(Path("/sys/fs/cgroup", controllers, folder, name).read_text())

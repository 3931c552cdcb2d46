"""Seeded random migrations, hints and requests never crash the engine, change an answer or leak a page.

The engine audits its pools and ledger whenever it idles, and exits on a fault. VERIFY_SEEDS runs more seeds.
"""

import os
from collections import Counter

from harness.engines import shared_engine
from harness.round_trip import fuzz
from harness.stages import main


async def run(disk, expected):
    counts = Counter()
    for seed in range(int(os.environ.get("VERIFY_SEEDS", "1"))):
        async with shared_engine(disk=disk).client() as engine:
            counts.update(await fuzz(engine, seed, steps=450, covering=expected))
    return ", ".join(f"{count} {what}" for what, count in sorted(counts.items()))


async def stage_three_tiers():
    return await run(True, {"hbm hits", "dram hits", "disk hits", "locked", "not_leaf", "stale"})


async def stage_two_tiers():
    return await run(False, {"hbm hits", "dram hits", "no_such_tier"})


if __name__ == "__main__":
    main(globals())

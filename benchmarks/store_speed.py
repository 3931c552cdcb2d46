"""How fast the disk tier writes and reads pages, beside `fio` on the same drive, and what a byte costs in CPU time.

python benchmarks/store_speed.py FOLDER [--gb 2] [--rounds 3]

Both move pieces of one page by direct I/O, over files that exist, as those of a full tier do. `fio` is given the better
of one thread with 16 pieces in flight, and 12 threads. The tier is also timed beside a stand-in for the scheduler, with
which its threads share the interpreter's lock. Figures are medians over the rounds.
"""

import ctypes
import json
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

import click

from aginfer_sglang.store.lru import Share
from aginfer_sglang.store.page_file import file_bytes
from aginfer_sglang.store.store import Page, PageStore

KIND = "0123456789abcdef"
BATCH_PAGES = 128
"""The most that SGLang asks for at once."""


HOLD_S = 0.001


class Tier:
    def __init__(self, folder: Path, pages: int, page_bytes: int) -> None:
        self._store = PageStore(folder, KIND, Share(pages * file_bytes(page_bytes)), patience_s=60)
        self._pool = ctypes.create_string_buffer(os.urandom(page_bytes) * BATCH_PAGES)
        self._memory = [[(ctypes.addressof(self._pool) + at * page_bytes, page_bytes)] for at in range(BATCH_PAGES)]
        self._pages, self._fillings = pages, 0

    def write(self) -> None:
        self._fillings += 1
        self._move(self._store.write)

    def read(self) -> None:
        self._move(self._store.read)

    def close(self) -> None:
        """Its upkeep would make the folder again."""
        self._store.close()

    def _move(self, transfer: Callable[..., list[bool]]) -> None:
        pages = [Page(f"{self._fillings} {number}", KIND) for number in range(self._pages)]
        for start in range(0, len(pages), BATCH_PAGES):
            batch = pages[start : start + BATCH_PAGES]
            if not all(transfer(batch, self._memory[: len(batch)])):
                raise click.ClickException(f"the store failed: {self._store.fault}")


def fio(way: str, file: Path, pages: int, page_bytes: int) -> float:
    """Returns the seconds that the quicker of two ways took, without its start."""

    def seconds(jobs: int, **how: object) -> float:
        part_bytes = max(1, pages // jobs) * page_bytes
        flags = {"name": "peer", "directory": file.parent, "filename": file.name, "rw": way, "bs": page_bytes, **how}
        flags |= {"numjobs": jobs, "size": part_bytes, "offset_increment": part_bytes, "direct": 1, "thread": 1}
        flags |= {"group_reporting": 1, "output-format": "json"}
        report = subprocess.run(["fio", *(f"--{name}={value}" for name, value in flags.items())], capture_output=True)
        if report.returncode:
            raise click.ClickException(f"fio failed: {report.stderr.decode()}")
        return pages * page_bytes / json.loads(report.stdout)["jobs"][0][way]["bw_bytes"]

    return min(seconds(1, ioengine="libaio", iodepth=16), seconds(12, ioengine="psync"))


@contextmanager
def busy_scheduler() -> Iterator[None]:
    """A thread that runs Python without rest, and lets go of the interpreter's lock once in `HOLD_S`."""
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            until = time.monotonic() + HOLD_S
            while time.monotonic() < until:
                pass
            time.sleep(0)

    (thread := threading.Thread(target=spin)).start()
    yield
    done.set()
    thread.join()


def seconds_of(action: Callable[[], None]) -> tuple[float, float]:
    """By the clock, and of CPU time."""
    started_at, before_s = time.monotonic(), time.process_time()
    action()
    return time.monotonic() - started_at, time.process_time() - before_s


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path))
@click.option("--gb", type=click.FloatRange(0.1, 1000), default=2.0, help="What each moves in a round.")
@click.option("--page-kib", type=click.IntRange(4, 65536), default=3584, help="By default, 64 tokens of a 7B model.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
def main(folder: Path, gb: float, page_kib: int, rounds: int) -> None:
    if not shutil.which("fio"):
        raise click.ClickException("fio is not installed")
    page_bytes = page_kib // 4 * 4096
    pages, samples = max(1, int(gb * 1e9 / page_bytes)), defaultdict(list)
    gb = pages * page_bytes / 1e9
    with (
        tempfile.TemporaryDirectory(prefix="aginfer-store-", dir=folder) as name,
        closing(Tier(Path(name, "pages"), pages, page_bytes)) as tier,
    ):
        file = Path(name, "fio")
        tier.write()
        fio("write", file, pages, page_bytes)
        for _ in range(rounds):
            for way, move in (("write", tier.write), ("read", tier.read)):
                samples[way, "fio"].append(fio(way, file, pages, page_bytes))
                alone_s, cpu_s = seconds_of(move)
                samples[way, "alone"].append(alone_s)
                samples[way, "cpu"].append(cpu_s)
                with busy_scheduler():
                    samples[way, "busy"].append(seconds_of(move)[0])
    for way in ("write", "read"):
        fio_s, alone_s, busy_s, cpu_s = (median(samples[way, what]) for what in ("fio", "alone", "busy", "cpu"))
        click.echo(
            f"{way}: fio {gb / fio_s:.2f} GB/s; the tier {gb / alone_s:.2f} ({fio_s / alone_s:.0%}), and beside a busy"
            f" scheduler {gb / busy_s:.2f} ({fio_s / busy_s:.0%}); {cpu_s / gb:.2f} CPU seconds a GB"
        )


if __name__ == "__main__":
    main()

"""Times the commands and the operator's routes, on small inputs and large ones. docs/overhead.md has its figures.

The routes are a real daemon's, before the harnesses' fake engine. The turns' own routes are in proxy_cost.py.
"""

import argparse
import asyncio
import shlex
import subprocess
import time
from statistics import median

import aiohttp

from aginfer.cli.launch.host import raise_file_limit
from harness.apis import request_body
from harness.daemons import DaemonClient
from harness.holding import busy_stack
from harness.processes import AGINFER, scratch
from harness.stages import until

CHAT = "/v1/chat/completions"
CALLS = 21
SIZES = {"small": (8, 2, 1), "large": (7900, 2000, 100)}
"""The programs that have been served, the turns that are held, and the classes. Each program has a key of its own."""
ROUTES = (
    *("/health", "/ready", "/v1/loads", "/metrics", "/", "/aginfer/page", "/aginfer/page?search=99"),
    *("/aginfer/overview", "/aginfer/programs", "/aginfer/state", "/aginfer/sizing", "/aginfer/usage"),
    *("/aginfer/turns", "/aginfer/turns?q=served7", "/aginfer/mode", "/aginfer/thresholds"),
)
COMMANDS = (
    "--version",
    "--help",
    "serve --help",
    "token",
    "files {folder}",
    "doctor --model {small_model}",
    "simulate --policy aginfer",
    "simulate --policy aginfer --trace {trace} --programs 96 --job-s 100",
    "simulate --policy aginfer --trace {trace} --programs 1000",
    "plan --model {small_model} --gpu H100 --ram-gb 200",
    "plan --model {large_model} --gpu H200 --gpus 8 --ram-gb 2000 --disk-gb 8000",
    "plan --model {large_model} --gpu H200 --gpus 8 --ram-gb 2000 --trace {trace}",
)


def time_commands(inputs: dict[str, object]) -> None:
    for command in COMMANDS:
        words = [word.format(**inputs, folder=scratch()) for word in shlex.split(command)]
        started = time.monotonic()
        subprocess.run([*AGINFER, *words], capture_output=True, check=True)
        print(f"| `{command}` | {time.monotonic() - started:.2f} s |", flush=True)


async def timed_ms(daemon: DaemonClient, method: str, route: str) -> float:
    started = time.monotonic()
    (await daemon.request(method, route)).raise_for_status()
    return (time.monotonic() - started) * 1000


async def time_routes(served: int, held: int, classes: int) -> dict[str, float]:
    tables = (f'[[class]]\nname = "c{number}"\n' for number in range(classes))
    (path := scratch() / "classes.toml").write_text("".join(tables))
    async with (
        busy_stack("--classes", path, "--max-held", held, "--target-wait-s", 3600) as (daemon, engine),
        aiohttp.ClientSession(str(daemon.base_url), connector=aiohttp.TCPConnector(limit=0)) as session,
    ):

        async def send(name: str, number: int, size_bytes: int) -> None:
            headers = {"authorization": f"Bearer {name}{number}", "x-aginfer-class": f"c{number % classes}"}
            body = request_body(CHAT, f"{name}{number}".ljust(size_bytes, "x")) | {"program_id": f"{name}{number}"}
            async with session.post(CHAT, json=body, headers=headers) as reply:
                await reply.read()

        await daemon.call("PUT", "/aginfer/mode", {"mode": "observe"})
        for number in range(served):
            await send("served", number, 1000)
        unit = {"parent": None, "tokens": 1, "tiers": ["dram"], "locked": False}
        programs = list(await daemon.programs())[-1000:]
        engine.state["ranks"][0]["units"] = [unit | {"hash": each, "programs": [each]} for each in programs]
        await daemon.call("PUT", "/aginfer/mode", {"mode": "active"})
        await daemon.has_read_the_state()
        waiting = asyncio.gather(*(send("held", number, 20_000) for number in range(held)))

        async def are_held() -> bool:
            return (await daemon.call("GET", "/aginfer/overview"))["held_requests"] == held

        await until(are_held, "the turns are held", 120)
        times_ms = {route: median([await timed_ms(daemon, "GET", route) for _ in range(CALLS)]) for route in ROUTES}
        ends_ms = [await timed_ms(daemon, "DELETE", f"/aginfer/programs/{each}") for each in programs[-CALLS:]]
        times_ms["DELETE /aginfer/programs/ID"] = median(ends_ms)
        times_ms["POST /aginfer/abort_held"] = await timed_ms(daemon, "POST", "/aginfer/abort_held")
        await waiting
    return times_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("routes")
    commands = parts.add_parser("commands")
    for name in ("trace", "small-model", "large-model"):
        commands.add_argument(f"--{name}", required=True)
    if (inputs := vars(parser.parse_args())).pop("part") == "commands":
        time_commands(inputs)
        return
    raise_file_limit()
    columns = [asyncio.run(time_routes(*size)) for size in SIZES.values()]
    for route in columns[0]:
        print(f"| `{route}` |", *(f"{column[route]:.1f} ms |" for column in columns))


if __name__ == "__main__":
    main()

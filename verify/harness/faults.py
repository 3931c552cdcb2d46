"""The faults. Each takes the rig, the agents at work on it, and a seeded generator."""

import asyncio
import contextlib
import shutil
import signal

from harness.guarded import AUTHORISED
from harness.models import with_a_bad_tensor
from harness.processes import scratch
from harness.stages import until
from harness.wire import connection, message, reset

_TIGHT = {"theta_lo": 0.05, "theta_hi": 0.1, "theta_crit": 0.97}
_SLACK = {"theta_lo": 0.98, "theta_hi": 0.99, "theta_crit": 1.0}


async def daemon_killed(rig, agents, rng):
    await rig.kill_and_restart_daemon()


async def engine_restarted(rig, agents, rng):
    rig.guarded.relaunch()
    await rig.engine_is_back()


async def engine_hung(rig, agents, rng):
    rig.guarded.process.signal_all(signal.SIGSTOP)
    try:
        await asyncio.sleep(rng.uniform(0.5, 4))
    finally:
        rig.guarded.process.signal_all(signal.SIGCONT)


async def cache_flushed(rig, agents, rng):
    """SGLang refuses a flush while requests run, so they are taken back first."""
    await rig.engine.call("POST", "/pause_generation", {"mode": "retract"})
    try:
        await rig.engine.flush()
    finally:
        await rig.engine.call("POST", "/continue_generation", {})


async def _fail_to_update(rig, checkpoint):
    reply = await rig.engine.post("/update_weights_from_disk", json={"model_path": str(checkpoint)})
    assert reply.status_code == 400, reply.text


async def update_rolled_back(rig, agents, rng):
    """SGLang loads a part of other weights, fails, and reads its own again."""
    await _fail_to_update(rig, with_a_bad_tensor())


async def update_from_nothing(rig, agents, rng):
    await _fail_to_update(rig, scratch())


async def connections_reset(rig, agents, rng):
    for _ in range(3):
        await asyncio.sleep(rng.uniform(0, 0.2))
        rig.cable.reset_all()


async def _intercept_webhooks(rig, agents):
    """Thresholds swing until the engine has reported a crossing."""
    usual = await rig.daemon.call("GET", "/aginfer/thresholds")
    rig.intercepted = events = []

    async def crossed():
        for thresholds in (_SLACK, _TIGHT):
            await rig.daemon.call("PUT", "/aginfer/thresholds", thresholds)
            await agents.are_served()
        return events

    await until(crossed, "the engine sends a webhook", 120)
    await rig.daemon.call("PUT", "/aginfer/thresholds", usual)
    rig.intercepted = None
    return events


async def webhooks_lost(rig, agents, rng):
    await _intercept_webhooks(rig, agents)


async def webhooks_repeated(rig, agents, rng):
    events = await _intercept_webhooks(rig, agents)
    await asyncio.gather(*(rig.daemon.call("POST", "/aginfer/event", event) for event in rng.choices(events, k=20)))


async def webhooks_late(rig, agents, rng):
    events = await _intercept_webhooks(rig, agents)
    await agents.are_served()
    for event in [*reversed(events), {"kind": "apply_failed", "batch_id": "batch-1", "hash": "long gone"}]:
        await rig.daemon.call("POST", "/aginfer/event", event)


@contextlib.contextmanager
def unwritable(folder):
    """Every read and write fails, as writes do on a full device. Permissions would not stop root."""
    aside = folder.rename(folder.with_suffix(".aside"))
    # The engine makes a folder that is missing.
    while not folder.is_file():
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(IsADirectoryError):
            folder.open("w").close()
    try:
        yield
    finally:
        while aside.exists():
            folder.unlink() if folder.is_file() else shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                aside.rename(folder)


async def disk_unwritable(rig, agents, rng):
    with unwritable(rig.guarded.disk_dir):
        await agents.are_served(12)


@contextlib.contextmanager
def disk_that_is(fault, folder):
    """`stalled`, `slow`, `unreadable` or `full`."""
    folder.mkdir(exist_ok=True)
    (folder / fault).touch()
    try:
        yield
    finally:
        (folder / fault).unlink()


async def disk_stalled(rig, agents, rng):
    """Some stalls outlast the store's patience."""
    with disk_that_is("stalled", rig.guarded.disk_dir):
        await asyncio.sleep(rng.uniform(0.5, 7))


async def disk_unreadable(rig, agents, rng):
    with disk_that_is("unreadable", rig.guarded.disk_dir):
        await agents.are_served(12)


async def disk_full(rig, agents, rng):
    with disk_that_is("full", rig.guarded.disk_dir):
        await agents.are_served(12)


async def folder_deleted(rig, agents, rng):
    shutil.rmtree(rig.guarded.disk_dir, ignore_errors=True)
    await until(lambda: any(rig.guarded.disk_dir.glob(".*.lock")), "the folder is made again")


def flip_a_byte(page):
    with page.open("r+b") as file:
        file.seek(3)
        flipped = bytes(byte ^ 0x40 for byte in file.read(1))
        file.seek(3)
        file.write(flipped)


def truncate(page):
    with page.open("r+b") as file:
        file.truncate(100)


def delete(page):
    page.unlink()


DAMAGES = flip_a_byte, truncate, delete


async def disk_damaged(rig, agents, rng):
    for page in sorted(rig.guarded.disk_dir.glob("*.bin")):
        if rng.random() < 0.2:
            with contextlib.suppress(FileNotFoundError):
                rng.choice(DAMAGES)(page)
    await rig.engine.post("/flush_cache")


async def slow_readers(rig, agents, rng):
    async def read_slowly(name):
        body = agents.body(name, stream=True)
        async with rig.daemon.stream("POST", "/generate", json=body, headers=agents.keys[name]) as reply:
            assert reply.status_code == 200
            await agents.are_served()
            agents.check(name, await reply.aread(), stream=True)

    await asyncio.gather(*map(read_slowly, rng.sample(list(agents.prompts), 3)))


async def disconnect_storm(rig, agents, rng):
    async def leave(request, share, stay_s, abruptly):
        async with connection(rig.daemon) as (_, writer):
            writer.write(request[: round(len(request) * share)])
            await asyncio.sleep(stay_s)
            if abruptly:
                reset(writer)

    def request_of(name):
        # SGLang aborts by prefix, and some of the ids that it makes for the agents' requests start so.
        body = agents.body(name, rng.random() < 0.5, 30) | {"rid": f"{rng.randrange(32):x}"}
        key = agents.keys[name].get("authorization")
        return message(b"/generate", body, f"authorization: {key}".encode() if key else AUTHORISED)

    requests = [request_of(name) for name in rng.choices(list(agents.prompts), k=24)]
    await asyncio.gather(
        *(leave(r, rng.choice([0.5, 1, 1]), rng.uniform(0, 0.3), rng.random() < 0.5) for r in requests)
    )


QUICK_FAULTS = (
    *(daemon_killed, engine_hung, cache_flushed, connections_reset, slow_readers, disconnect_storm),
    *(update_rolled_back, update_from_nothing),
    *(webhooks_lost, webhooks_repeated, webhooks_late),
    *(disk_unwritable, disk_stalled, disk_damaged, disk_unreadable, disk_full, folder_deleted),
)

"""What a fleet's clients send through the gateway, and what they wait for."""

from harness.apis import ROUTES, request_body
from harness.processes import free_port, scratch
from harness.stages import until
from harness.tenants import digest

CHAT = ROUTES[0]
KEY, REPLICA, PROGRAM = "x-smg-routing-key", "x-smg-routed-worker-id", "x-aginfer-program"
CLASS, CARRIED_CLASS = "x-aginfer-class", "x-request-id-aginfer-class"
CLASSES = f"""
    [[class]]
    name = "people"
    keys = ["{digest("sk-alice")}", "{digest("sk-bob")}"]

    [[class]]
    name = "batch"
    service_tiers = ["flex"]
    weight = 0.5
"""


def gateway_address():
    """Its port, and the flags that tell a daemon of it."""
    port = free_port()
    return port, ("--gateway-url", f"http://127.0.0.1:{port}")


def classes_flags(text):
    (path := scratch() / "classes.toml").write_text(text)
    return "--classes", path


async def send(gateway, name, text="Hello", route=CHAT, headers=None, **fields):
    headers = ({KEY: name} if name else {}) | (headers or {})
    return await gateway.post(route, json=request_body(route, text) | fields, headers=headers)


async def turn(*args, **options):
    reply = await send(*args, **options)
    assert reply.status_code == 200, reply.text
    return reply


async def has_loads(gateway, count, least=0.0):
    async def holds():
        loads = await gateway.loads()
        return len(loads) == count and min(loads.values()) >= least

    await until(holds, f"the gateway has {count} loads of at least {least}")


async def moved(*daemons):
    return sum([await daemon.metric("turns_total", outcome="moved") for daemon in daemons])


async def has_stopped(process):
    await until(lambda: not process.alive, "it has exited", 120)
    assert process.popen.returncode == 0 and "Traceback" not in process.log

import asyncio
import hashlib
from unittest.mock import Mock

import httpx
import pytest
from starlette.exceptions import HTTPException

from aginfer.classes_file import Classes
from aginfer.errors import DeploymentError
from aginfer.proxy.callers import ANONYMOUS, Caller, Callers, Origins
from aginfer.proxy.journal import Journal
from aginfer.proxy.routes import Proxy
from aginfer.proxy.server import App
from aginfer.scheduler.programs import Terms, TrafficClass
from aginfer.scheduler.tracker import TooManyPrograms


def digest(key):
    return hashlib.sha256(key.encode()).hexdigest()


def bearer(key):
    return {"authorization": f"Bearer {key}"}


GOLD, TWIN, QUICK = TrafficClass("gold", 5, 10), TrafficClass("twin", 5, 10), TrafficClass("quick", 1, 0.1)
BATCH, OPEN = TrafficClass("batch", 600), TrafficClass("open", 2, 20)
CLASSES = Classes(
    {each.name: each for each in (BATCH, GOLD, TWIN, QUICK, OPEN)},
    {digest(each.name): each for each in (GOLD, TWIN, QUICK, BATCH)},
    {"flex": BATCH, "priority": GOLD},
    "x-tenant",
)
CALLERS = Callers("engine", CLASSES, 60)


@pytest.mark.parametrize(
    ("key", "asked", "tier", "given"),
    [
        ("gold", None, None, "gold"),
        ("gold", "batch", None, "batch"),
        ("gold", "default", "flex", "default"),
        ("gold", "unknown", "flex", "batch"),
        ("gold", None, "auto", "gold"),
        ("gold", "twin", None, "gold"),
        ("gold", "quick", None, "gold"),
        ("gold", "open", None, "gold"),
        ("batch", "default", None, "batch"),
        ("batch", None, "priority", "batch"),
        ("engine", None, None, "default"),
        ("engine", "gold", None, "default"),
        ("engine", None, "priority", "default"),
        ("engine", "batch", None, "batch"),
        ("engine", "open", None, "open"),
    ],
)
def test_no_request_gets_a_better_class_than_its_key(key, asked, tier, given):
    assert CALLERS.class_of(CALLERS.recognise(bearer(key)), asked, tier).name == given


@pytest.mark.parametrize(
    ("headers", "key", "traffic_class", "is_tenant"),
    [
        ({"authorization": "bearer engine"}, "engine", None, False),
        (bearer("engine") | {"x-api-key": "own"}, "own", None, False),
        (bearer("gold") | {"x-api-key": "made up"}, "gold", GOLD, True),
        (bearer("dummy") | {"x-api-key": "gold"}, "gold", GOLD, True),
        (bearer("batch") | {"x-tenant": "gold"}, "batch", BATCH, True),
        (bearer("engine") | {"x-tenant": "gold"}, "gold", GOLD, True),
        (bearer("engine") | {"x-tenant": "unlisted", "x-api-key": "gold"}, "unlisted", None, True),
    ],
)
def test_the_key_that_counts(headers, key, traffic_class, is_tenant):
    caller = CALLERS.recognise(headers)
    assert (caller.key_digest, caller.traffic_class, caller.is_tenant) == (digest(key)[:12], traffic_class, is_tenant)


@pytest.mark.parametrize("headers", [{}, bearer(""), bearer("\xe9"), {"x-api-key": "engine"}, {"x-tenant": "gold"}])
def test_any_other_request_is_refused(headers):
    with pytest.raises(HTTPException) as refusal:
        CALLERS.recognise(headers)
    assert refusal.value.status_code == 401


def test_an_open_engine_takes_any_key_and_tells_them_apart():
    callers = Callers(None, Classes(), 60)
    assert callers.recognise({}) == ANONYMOUS
    assert callers.recognise(bearer("a")) == callers.recognise({"x-api-key": "a"}) == Caller(digest("a")[:12])


def test_a_tenants_key_never_reaches_the_engine():
    sent = [(b"x-api-key", b"gold"), (b"accept", b"*/*"), (b"authorization", b"Bearer dummy")]
    relayed = CALLERS.for_engine(CALLERS.recognise({"x-api-key": "gold"}), sent)
    assert relayed == [(b"accept", b"*/*"), (b"authorization", b"Bearer engine")]


@pytest.mark.parametrize(("classes", "traffic_class"), [(Classes(), TrafficClass()), (CLASSES, GOLD)])
def test_the_tracker_is_given_the_turns_terms(classes, traffic_class):
    loop = Mock(tracker=Mock(programs={}, arrive=Mock(side_effect=TooManyPrograms)))
    limits = {"max_upload_mib": 1, "upload_timeout_s": 60, "max_held_mib": 1, "max_wait_s": 60, "target_wait_s": 60}
    settings = Mock(engine_api_key=None, allow_origins=None, host="::1", **limits)
    proxy = Proxy(settings, loop, Mock(), Mock(), Journal(loop, []), None)
    proxy.set_classes(classes)

    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(App(proxy.routes()))) as client:
            return await client.post("http://daemon/generate", json={"priority": 100}, headers=bearer("gold"))

    assert asyncio.run(ask()).status_code == 429
    assert Terms(traffic_class, digest("gold")[:12], 100) in loop.tracker.arrive.call_args.args


def test_keys_share_kv_only_within_a_group():
    groups = {"gold": "team", "twin": "team", "batch": "public"}
    callers = Callers("engine", Classes(CLASSES.by_name, CLASSES.by_key, kv_groups=groups), 60)
    gold, twin, quick, batch, engine = (
        callers.recognise(bearer(k)) for k in ("gold", "twin", "quick", "batch", "engine")
    )
    assert gold.kv_tag == twin.kv_tag and batch.kv_tag == engine.kv_tag == ""
    assert len({gold.kv_tag, quick.kv_tag, engine.kv_tag}) == 3
    assert len({caller.isolation.tag for caller in (gold, twin, quick, batch, engine)}) == 5


def is_let_in(headers, method="POST", listed=None, listen_host="127.0.0.1"):
    try:
        Origins(listed, listen_host).check(method, headers)
    except HTTPException as refusal:
        assert refusal.status_code == 403
        return False
    return True


@pytest.mark.parametrize(
    "origin",
    ["http://localhost:3000", "http://127.0.0.1", "https://[::1]:8", "tauri://localhost", "http://a.localhost"],
)
def test_a_local_page_is_let_in(origin):
    assert is_let_in({"origin": origin})


@pytest.mark.parametrize(
    "origin",
    [
        *("https://site.example", "null", "", "localhost", "http://localhost.example", "http://127.0.0.1.example"),
        *("http://localhost@site.example", "https://app.example:8", "http://app.example", "http://192.0.2.1"),
    ],
)
def test_any_other_page_must_be_listed(origin):
    headers = {"origin": origin, "host": origin.partition("://")[2]}
    assert not is_let_in(headers, listed="https://app.example") and is_let_in(headers, listed="*")
    assert is_let_in({"origin": "https://app.example"}, listed="https://other.example, https://App.example/")


@pytest.mark.parametrize(
    ("host", "is_safe"),
    [
        *((host, True) for host in ("localhost:8300", "127.0.0.1:8300", "[::1]", "upstream_name", "app.example:8300")),
        *((host, False) for host in ("site.example:8300", "site.example.", "localhost.example", "a!b.example")),
    ],
)
def test_a_name_that_may_have_been_pointed_at_loopback_reads_nothing(host, is_safe):
    assert is_let_in({"host": host}, "GET", "https://app.example") == is_safe
    assert is_let_in({"host": host}, "POST") and is_let_in({"host": host}, "GET", listen_host="0.0.0.0")


@pytest.mark.parametrize("listed", ["app.example", "https://app.example/path", "https://*.example"])
def test_a_listed_origin_must_be_one(listed):
    with pytest.raises(DeploymentError, match="--allow-origins"):
        Origins(listed, "127.0.0.1")


def test_only_a_key_stands_in_for_an_origin():
    keyless = Callers(None, CLASSES, 60)
    assert keyless.goes_by_key("POST", bearer("gold")) and keyless.goes_by_key("OPTIONS", {})
    assert not any(keyless.goes_by_key("POST", headers) for headers in ({}, bearer("any"), {"x-tenant": "gold"}))
    assert CALLERS.goes_by_key("POST", {}) and not Callers(None, Classes(), 60).goes_by_key("OPTIONS", {})

"""Whose key a request has, whether that and its origin let it in, and which class it is served in."""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from aginfer.classes_file import Classes
from aginfer.errors import DeploymentError
from aginfer.origins import AUTHORITY, ORIGIN, address_of, host_in, is_local, is_local_origin
from aginfer.proxy.gateway import CARRIED_PREFIX
from aginfer.proxy.headers import Headers
from aginfer.proxy.isolation import Isolation
from aginfer.scheduler.programs import TrafficClass

NO_KEY = "none"
DIGEST_DIGITS = 12


@dataclass(frozen=True, slots=True)
class Caller:
    key_digest: str = NO_KEY
    traffic_class: TrafficClass | None = None
    """The class that lists its key."""
    isolation: Isolation | None = None
    """None unless the daemon has tenants."""

    @property
    def is_tenant(self) -> bool:
        """The classes file or a gateway vouches for it, so it is one of several who do not trust each other."""
        return self.isolation is not None and self.isolation.is_tenant

    @property
    def kv_tag(self) -> str:
        return self.isolation.kv_tag if self.isolation else ""


ANONYMOUS = Caller()


class Callers:
    def __init__(self, engine_key: str | None, classes: Classes, default_target_s: float) -> None:
        self._engine_key = (engine_key or "").encode()
        self._classes = classes
        self._default_target_s = default_target_s
        self._default = classes.by_name.get(TrafficClass().name, TrafficClass())
        self._by_name = {self._default.name: self._default} | classes.by_name
        self._reserved = set(classes.by_key.values())

    def recognise(self, headers: Mapping[str, str]) -> Caller:
        """Raises 401 for a request that has neither the engine's key nor a listed one."""
        is_trusted = self._engine_accepts(headers.get("authorization", ""))
        named = is_trusted and self._classes.key_header and headers.get(self._classes.key_header)
        digests = [_sha256(named)] if named else _key_digests(headers)
        for digest in digests:
            if listed := self._classes.by_key.get(digest):
                return self._tenant(digest, listed)
        if not is_trusted:
            raise _unauthorized("the API key is missing or wrong.")
        if named:
            return self._tenant(digests[0], None)
        isolation = Isolation() if self._classes.has_tenants else None
        return Caller(digests[0][:DIGEST_DIGITS] if digests else NO_KEY, None, isolation)

    def check_key_was_carried(self, caller: Caller, headers: Mapping[str, str]) -> None:
        """For a request from the gateway. A tenant whose key was dropped would get the class and KV of strangers."""
        if caller.is_tenant:
            return
        if (name := self._classes.key_header) and not name.startswith(CARRIED_PREFIX):
            remedy = f"In the classes file, give `key_header` a name that starts with `{CARRIED_PREFIX}`."
            raise HTTPException(403, f"the gateway drops the header `{name}`, which names the tenant. {remedy}")
        if self._classes.by_key and "authorization" not in headers:
            raise _unauthorized("the gateway drops `x-api-key`. A caller with no key may send any text as one.")

    def _tenant(self, digest: str, listed: TrafficClass | None) -> Caller:
        kv_group = self._classes.kv_groups.get((listed or self._default).name)
        return Caller(digest[:DIGEST_DIGITS], listed, Isolation.of_tenant(digest, kv_group))

    def goes_by_key(self, method: str, headers: Mapping[str, str]) -> bool:
        """Whether a key decides on this request, wherever it is from. A browser's preflight never has the key."""
        if self._engine_key or (method == "OPTIONS" and self._classes.by_key):
            return True
        return bool(self._classes.by_key) and any(digest in self._classes.by_key for digest in _key_digests(headers))

    def for_engine(self, caller: Caller, headers: Headers) -> Headers:
        """SGLang takes one key, so that goes in place of a tenant's own."""
        if not (caller.is_tenant and self._engine_key):
            return headers
        others = [header for header in headers if header[0] not in (b"authorization", b"x-api-key")]
        return [*others, (b"authorization", b"Bearer " + self._engine_key)]

    def class_of(self, caller: Caller, asked_name: str | None, service_tier: str | None) -> TrafficClass:
        own = caller.traffic_class or self._default
        asked = self._by_name.get(asked_name or "") or self._classes.by_service_tier.get(service_tier or "") or own
        is_open = caller.traffic_class is None and asked not in self._reserved
        return asked if is_open or self._is_worse(asked, own) else own

    def _is_worse(self, one: TrafficClass, other: TrafficClass) -> bool:
        """An equal class is not: its share and its caps are someone else's."""
        wait_s, other_wait_s = (each.target_wait_s or self._default_target_s for each in (one, other))
        is_no_better = one.weight <= other.weight and wait_s >= other_wait_s
        return is_no_better and (one.weight, wait_s) != (other.weight, other_wait_s)

    def _engine_accepts(self, authorization: str) -> bool:
        """As SGLang does on the routes that agents use: it reads no other header, and its admin key does not count."""
        if not self._engine_key:
            return True
        scheme, _, key = authorization.partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self._engine_key)


def _unauthorized(cause: str) -> HTTPException:
    return HTTPException(401, f"{cause} Send it as `Authorization: Bearer KEY`.", {"www-authenticate": "Bearer"})


def _key_digests(headers: Mapping[str, str]) -> list[str]:
    keys = headers.get("x-api-key"), headers.get("authorization", "").rpartition(" ")[2]
    return [_sha256(key) for key in keys if key]


def _sha256(key: str) -> str:
    return hashlib.sha256(key.encode("latin-1")).hexdigest()


class Origins:
    """The web pages that may call with no key. A browser on this host would otherwise let any site reach loopback."""

    def __init__(self, listed: str | None, listen_host: str) -> None:
        """Raises DeploymentError."""
        self._listed = {origin.strip().lower().rstrip("/") for origin in (listed or "").split(",")} - {""}
        for origin in self._listed - {"*"}:
            if not ORIGIN.fullmatch(origin):
                raise DeploymentError(f"--allow-origins takes origins such as https://app.example, and not {origin!r}")
        self._listed_hosts = {host_in(ORIGIN, origin) for origin in self._listed}
        self._listens_locally = is_local(listen_host)

    def check(self, method: str, headers: Mapping[str, str]) -> None:
        """Raises 403."""
        if "*" in self._listed:
            return
        if (origin := headers.get("origin")) is not None:
            if origin.lower() not in self._listed and not is_local_origin(origin):
                raise HTTPException(403, "a page of this origin needs an API key, or to be listed in --allow-origins")
        elif method in ("GET", "HEAD") and self._may_be_rebound(host_in(AUTHORITY, headers.get("host", ""))):
            raise HTTPException(403, "this `Host` needs an API key, or its origin to be listed in --allow-origins")

    def _may_be_rebound(self, host: str) -> bool:
        """A site that points its own name at loopback is of the same origin, so a browser sends none with its GETs."""
        is_public_name = "." in host and address_of(host) is None and not is_local(host)
        return self._listens_locally and is_public_name and host not in self._listed_hosts

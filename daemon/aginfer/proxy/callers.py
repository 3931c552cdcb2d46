"""Whose key a request has, whether that lets it in, and which class it is served in."""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from aginfer.classes_file import Classes
from aginfer.proxy.headers import Headers
from aginfer.scheduler.classes import TrafficClass

NO_KEY = "none"
_SHOWN_DIGITS = 12


@dataclass(frozen=True, slots=True)
class Caller:
    key_digest: str = NO_KEY
    traffic_class: TrafficClass | None = None
    """The class that lists its key."""
    is_tenant: bool = False
    """The classes file or a gateway vouches for it, so it is one of several who do not trust each other."""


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
        authorization = headers.get("authorization", "")
        keys = [headers.get("x-api-key"), authorization.rpartition(" ")[2]]
        is_trusted = self._engine_accepts(authorization)
        named = is_trusted and self._classes.key_header and headers.get(self._classes.key_header)
        digests = [hashlib.sha256(key.encode("latin-1")).hexdigest() for key in ([named] if named else keys) if key]
        for digest in digests:
            if listed := self._classes.by_key.get(digest):
                return Caller(digest[:_SHOWN_DIGITS], listed, is_tenant=True)
        if not is_trusted:
            detail = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise HTTPException(401, detail, {"www-authenticate": "Bearer"})
        return Caller(digests[0][:_SHOWN_DIGITS], is_tenant=bool(named)) if digests else ANONYMOUS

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

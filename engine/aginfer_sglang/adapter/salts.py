"""Keeps a key's KV apart on the routes whose bodies take no `cache_salt`, at every level.

The daemon sends the salt in a header. An embedding request has no field for it, so there it travels to the scheduler
among the sampling parameters.
"""

from typing import Any

from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from aginfer.protocol import CACHE_SALT_HEADER
from aginfer_sglang.adapter.wrap import Hook, around

_PARAMETER = "aginfer_cache_salt"


def attach() -> None:
    pending: str | None = None
    """The salt of the embedding request that the scheduler is taking in."""

    @around(TokenizerManager, "generate_request")
    def _(generate_request: Hook, manager: Any, obj: Any, request: Any = None) -> Any:
        salt = None if request is None else request.headers.get(CACHE_SALT_HEADER)
        if not isinstance(obj, GenerateReqInput):
            obj.sampling_params = _with_salt(obj.sampling_params, salt)
        elif salt:
            obj.cache_salt = salt
        return generate_request(manager, obj, request)

    @around(Scheduler, "handle_embedding_request")
    def _(handle: Hook, scheduler: Any, request: Any, **kwargs: Any) -> Any:
        nonlocal pending
        pending = (request.sampling_params.custom_params or {}).get(_PARAMETER)
        request.sampling_params.custom_params = None
        try:
            return handle(scheduler, request, **kwargs)
        finally:
            pending = None

    @around(Scheduler, "_maybe_namespace_elastic_radix_cache")
    def _(namespace: Hook, scheduler: Any, req: Any) -> None:
        namespace(scheduler, req)
        if pending:
            req.cache_salt = req._user_cache_salt = pending


def _with_salt(parameters: Any, salt: str | None) -> Any:
    """An embedding has no use for custom parameters, and a client's own could pass for another's salt."""
    if isinstance(parameters, list):
        return [_with_salt(each, salt) for each in parameters]
    return (parameters or {}) | {"custom_params": {_PARAMETER: salt} if salt else None}

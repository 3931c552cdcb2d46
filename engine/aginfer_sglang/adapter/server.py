"""The seams in each HTTP process."""

import logging
import os
from typing import Any

from sglang.srt.managers import io_struct
from sglang.srt.managers.tokenizer_manager import TokenizerManager, print_exception_wrapper
from sglang.srt.runtime_context import get_serving

from aginfer.control_token import chosen_token, own_token, token_for
from aginfer.protocol import PROGRAM_HEADER
from aginfer_sglang.adapter import announce, liveness, names
from aginfer_sglang.adapter.envelopes import ControlReq, ControlReqOutput, Heartbeat, label_request
from aginfer_sglang.adapter.link import SchedulerLink
from aginfer_sglang.adapter.names import general
from aginfer_sglang.adapter.wrap import Hook, Seams, around
from aginfer_sglang.server.browsers import without_foreign_pages
from aginfer_sglang.server.control import Control
from aginfer_sglang.server.notifier import Notifier
from aginfer_sglang.server.routes import is_worth_logging, routes

_RANK_HEADER = "x-data-parallel-rank"

_seams = Seams()


def attach() -> None:
    io_struct.hook_custom_types(ControlReq, ControlReqOutput, Heartbeat)

    around(TokenizerManager, "generate_request")(_on_named_rank)

    # Not before, since the schedulers' processes have no use for the server's module.
    @around(TokenizerManager, "init_communicators")
    def _(init_communicators: Hook, manager: Any) -> None:
        from sglang.srt.entrypoints import http_server

        names.check(general.IN_THE_SERVER)
        init_communicators(manager)

        @around(http_server, "set_global_state")
        def _(set_global_state: Hook, state: Any) -> None:
            set_global_state(state)
            _mount(http_server.app, manager, state.scheduler_info)


def _on_named_rank(generate_request: Hook, manager: Any, obj: Any, request: Any = None) -> Any:
    """SGLang reads this header on some routes only. Here it counts on all of them, at every level."""
    if request is not None and (rank := request.headers.get(_RANK_HEADER)) is not None:
        if not rank.isdecimal():
            raise ValueError(f"{_RANK_HEADER} must be a whole number, and is {rank!r}")
        obj.routed_dp_rank = int(rank)
    return generate_request(manager, obj, request)


def _mount(app: Any, manager: Any, scheduler_info: dict[str, Any]) -> None:
    if not get_serving().api_key:
        # The app may have started, and would then take no more middleware.
        app.router.middleware_stack = without_foreign_pages(app.router.middleware_stack)
    if (support := announce.heard_in(scheduler_info)).level == "gated":
        return
    daemon_url = os.environ["AGINFER_NOTIFY_URL"]
    manager.aginfer_control = Control(
        SchedulerLink(manager), Notifier(daemon_url, token_for(daemon_url, chosen_token())), support
    )
    app.router.routes += routes(manager.aginfer_control, own_token(chosen_token()))
    logging.getLogger("uvicorn.access").addFilter(is_worth_logging)
    liveness.attach_to_server(manager)
    _seams.attach()


@_seams.around(TokenizerManager, "auto_create_handle_loop")
def _(start_tasks: Hook, manager: Any) -> None:
    is_first = manager.event_loop is None
    start_tasks(manager)
    if is_first:
        watch = print_exception_wrapper(manager.aginfer_control.watch)
        manager.asyncio_tasks.add(manager.event_loop.create_task(watch))


@_seams.around(TokenizerManager, "sigterm_watchdog")
async def _(exit_when_idle: Hook, manager: Any) -> None:
    """An engine is idle for a moment between two turns, however many the daemon holds."""
    await manager.aginfer_control.until_it_may_stop()
    await exit_when_idle(manager)


@_seams.around(TokenizerManager, "generate_request")
def _(generate_request: Hook, manager: Any, obj: Any, request: Any = None) -> Any:
    if (
        request is not None
        and isinstance(obj, io_struct.GenerateReqInput)
        and (context := request.headers.get(PROGRAM_HEADER))
    ):
        label_request(obj, context)
        if obj.routed_dp_rank is None:
            obj.routed_dp_rank = manager.aginfer_control.rank_of(context)
    return generate_request(manager, obj, request)

"""Tells the level: in the log, and in what the schedulers report at start-up, which /server_info repeats."""

import importlib
import logging
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec

from aginfer.levels import Demands
from aginfer.protocol import EXIT_CONFIG, Support
from aginfer_sglang.adapter.wrap import Hook, around

_KEY = "aginfer"

_log = logging.getLogger(__name__)


def refuse(cause: str) -> NoReturn:
    print(f"aginfer: {cause}", file=sys.stderr, flush=True)
    raise SystemExit(EXIT_CONFIG)


def demands() -> Demands:
    try:
        return Demands.from_variables()
    except ValueError as error:
        refuse(str(error))


def check_demands(support: Support, no_codec: str | None = None, no_disk: str | None = None) -> None:
    if cause := demands().unmet(support, no_codec=no_codec, no_disk=no_disk):
        refuse(cause)


def attach(support_of: Callable[[Any], Support]) -> None:
    """`support_of` is asked in each scheduler's process, once that has its cache."""
    schedulers = importlib.import_module("sglang.srt.managers.scheduler")
    replicas = importlib.import_module("sglang.srt.managers.data_parallel_controller")

    @around(schedulers.Scheduler, "get_init_info")
    def _(get_init_info: Hook, scheduler: Any) -> Any:
        support = support_of(scheduler)
        _log.info("aginfer: the level is %s", support)
        return get_init_info(scheduler) | {_KEY: msgspec.to_builtins(support)}

    @around(replicas.DataParallelController, "get_init_info")
    def _(get_init_info: Hook, controller: Any) -> Any:
        support = heard_in(controller._scheduler_init_infos[0])
        return get_init_info(controller) | {_KEY: msgspec.to_builtins(support)}


def heard_in(scheduler_info: dict[str, Any]) -> Support:
    if _KEY not in scheduler_info:
        refuse("the plugin did not attach to the schedulers: install it on every host, and set its variables there")
    return msgspec.convert(scheduler_info[_KEY], Support)

"""What is attached in every process. The rest follows once a process knows the level."""

import logging
import os
from importlib.metadata import version

import msgspec

from aginfer import levels
from aginfer.control_token import chosen_token, own_token
from aginfer.errors import DeploymentError
from aginfer.protocol import Support
from aginfer_sglang.adapter import announce, cpu, names
from aginfer_sglang.adapter.capacity.install import Capacity
from aginfer_sglang.adapter.names import capacity, codecs, general, scheduling

_log = logging.getLogger(__name__)


def install() -> None:
    try:
        if cpu.is_selected():
            from aginfer_sglang.adapter.cpu import platform

            platform.attach()
        if not os.environ.get("AGINFER_NOTIFY_URL"):
            return
        if (support := levels.of_version(version("sglang"))).level == "gated":
            _attach_to_untested(support)
        else:
            _attach()
    except DeploymentError as error:
        announce.refuse(error.message)
    except Exception as error:
        # SGLang's loader would log an exception and serve on, unpatched.
        announce.refuse(f"cannot patch this SGLang: {error!r}")


def _attach() -> None:
    # A fault in the token's file is better met before the model has loaded.
    own_token(chosen_token())
    names.check(general.NAMES, scheduling.NAMES, capacity.BUILDER, capacity.ONE_COPY, codecs.NAMES)
    if cpu.is_selected():
        names.check(general.ON_A_CPU)

    from aginfer_sglang.adapter import build, defaults, host_budget, liveness, salts, server, training

    added = Capacity()
    announce.attach(lambda engine: added.added_to(msgspec.structs.replace(engine.aginfer_support, isolates_keys=True)))
    for seams in (added, defaults, build, server, salts, training, host_budget, liveness):
        seams.attach()


def _attach_to_untested(support: Support) -> None:
    """Only its host pools are touched, and it serves even if it cannot tell its level."""
    announce.check_demands(support)
    added = Capacity()
    added.attach()
    try:
        announce.attach(lambda _engine: added.added_to(support))
    except (ImportError, AttributeError):
        _log.warning("aginfer: the level is %s. Give its daemon --engine-kind stock.", support)

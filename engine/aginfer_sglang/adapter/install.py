"""What is attached in every process. The rest follows once a process knows the level."""

import os
from importlib.metadata import version

from aginfer import levels
from aginfer.control_token import chosen_token, own_token
from aginfer.errors import DeploymentError
from aginfer_sglang.adapter import announce, cpu, names


def install() -> None:
    try:
        if cpu.is_selected():
            from aginfer_sglang.adapter.cpu import platform

            platform.attach()
        if not os.environ.get("AGINFER_NOTIFY_URL"):
            return
        if (support := levels.of_version(version("sglang"))).level == "gated":
            announce.attach_to_untested(support)
            return

        # A fault in the token's file is better met before the model has loaded.
        own_token(chosen_token())
        names.check(names.EVERYWHERE)
        if cpu.is_selected():
            names.check(names.ON_A_CPU)

        from aginfer_sglang.adapter import build, defaults, host_budget, liveness, salts, server, training

        for module in (announce, defaults, build, server, salts, training, host_budget, liveness):
            module.attach()
    except DeploymentError as error:
        announce.refuse(error.message)
    except Exception as error:
        # SGLang's loader would log an exception and serve on, unpatched.
        announce.refuse(f"cannot patch this SGLang: {error!r}")

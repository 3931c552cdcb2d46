"""aginfer's SGLang plugin: mechanism only. Every module here is internal.

`rank/` runs in each scheduler process and `server/` in the HTTP process. `seams`, `model_check`, `host_budget`,
`liveness`, `identity/`, `rank/cache`, `rank/tiers`, `rank/window*`, `rank/writeback`, `rank/pages`, `rank/agent`,
`server/link` and `cpu/` are the modules that reach into SGLang.
"""

import os

from aginfer_sglang import cpu


def install() -> None:
    """SGLang calls this in each of its processes. Unless asked for, it does nothing."""
    switched_on = bool(os.environ.get("AGINFER_NOTIFY_URL"))
    if not switched_on and not cpu.is_selected():
        return

    from aginfer_sglang import support

    support.check_version()
    try:
        if cpu.is_selected():
            from aginfer_sglang.cpu import platform

            platform.attach()
        if switched_on:
            from aginfer_sglang import host_budget, liveness, model_check, seams

            seams.attach()
            model_check.attach()
            host_budget.attach()
            liveness.attach()
    except Exception as error:
        # SGLang's loader would log an exception and serve on, unpatched.
        support.refuse(f"cannot patch this SGLang: {error!r}")

"""Has a CPU engine take a GPU's way: the trial, and then the real kernels, which Triton's interpreter runs.

On the rank in VERIFY_NO_INTERPRETER the trial's process has no interpreter, so its kernels cannot be compiled.
"""

import os
import sys

if "aginfer_sglang" in sys.orig_argv:
    import aginfer_sglang

    install = aginfer_sglang.install

    def install_with_kernels():
        install()
        from sglang.srt.runtime_context import get_parallel

        from aginfer_sglang.adapter.capacity.coded_pool import Source
        from aginfer_sglang.codec import trial

        failure = trial.failure

        def failure_on_one_rank(layout, device):
            if os.environ.get("VERIFY_NO_INTERPRETER") == str(get_parallel().tp_rank):
                del os.environ["TRITON_INTERPRET"]
            return failure(layout, device)

        trial.failure = failure_on_one_rank
        Source.uses_kernels = True

    aginfer_sglang.install = install_with_kernels

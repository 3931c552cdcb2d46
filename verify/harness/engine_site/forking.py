"""SGLang forks its workers here, where it would spawn them. Each would import it anew, which is most of a start."""

import functools
import gc
import multiprocessing
import os

import setproctitle

_set_start_method = multiprocessing.set_start_method
multiprocessing.set_start_method = lambda _method, force: _set_start_method("fork", force)
# It finds its room by the environment, which must not have grown yet.
setproctitle.getproctitle()
# The CPU platform sets this for the workers, but Triton reads it as each kernel is imported.
os.environ["TRITON_INTERPRET"] = "1"


@functools.cache
def _collect_again():
    gc.freeze()
    gc.enable()


# Collections would take a quarter of the imports' time.
gc.disable()
os.register_at_fork(before=_collect_again)

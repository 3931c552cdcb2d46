"""The second rank can map a little shared memory, and not a whole pool."""

import errno
import mmap
import os
import sys


def _refuse(event, args):
    if event == "mmap.__new__" and args[0] >= 0 and args[1] > 16 * mmap.PAGESIZE:
        is_ours = "aginfer-host-tier" in os.readlink(f"/proc/self/fd/{args[0]}")
        if is_ours and sys.modules["torch"].distributed.get_rank() == 1:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


sys.addaudithook(_refuse)

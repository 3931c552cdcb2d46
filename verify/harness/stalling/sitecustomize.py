"""With this on its path, an engine's disk stands still while the tier's folder has a file named `stalled`."""

import os
import time


def _stalling(transfer):
    def call(*args):
        while os.path.exists(os.path.join(os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"], "stalled")):
            time.sleep(0.01)
        return transfer(*args)

    return call


os.readv, os.writev = _stalling(os.readv), _stalling(os.writev)

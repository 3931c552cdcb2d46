"""`launch_each.py COMMANDS FILE`: launch SGLang with each model and flags, and write each exit status and log to FILE.

Importing SGLang takes far longer than a refusal does, so that is done once and each launch is a fork.
"""

import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path


def launch(flags, log):
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    sys.argv = ["sglang", "--model-path", *flags]
    runpy.run_module("sglang.launch_server", run_name="__main__")


def outcome(flags):
    with tempfile.TemporaryFile("w+") as log:
        child = multiprocessing.get_context("fork").Process(target=launch, args=(flags, log))
        child.start()
        child.join()
        log.seek(0)
        return child.exitcode, log.read()


if __name__ == "__main__":
    from sglang.srt.plugins import load_plugins

    load_plugins()
    Path(sys.argv[2]).write_text(json.dumps([outcome(flags) for flags in json.loads(sys.argv[1])]))

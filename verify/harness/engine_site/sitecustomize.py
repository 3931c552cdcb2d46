"""What a harness changes in an engine's processes. Python runs this at start-up, if its folder is on the path."""

import os
import sys

import faulty_disk  # noqa: F401

if os.environ.get("VERIFY_FORK") and "aginfer_sglang" in sys.orig_argv:
    import forking  # noqa: F401

# Other modules of this folder, which a stage asks for by name.
for name in os.environ.get("VERIFY_SITE", "").split():
    __import__(name)

import os
import subprocess

import psutil

from aginfer.cli.launch.supervisor import _is_alive_in


def test_a_restart_waits_for_its_groups_live_processes_and_not_for_those_that_nobody_reaps():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as child:
        process = psutil.Process(child.pid)
        assert _is_alive_in(child.pid, process) and not _is_alive_in(os.getpgrp(), process)
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert not _is_alive_in(child.pid, process)
    assert not _is_alive_in(child.pid, process)

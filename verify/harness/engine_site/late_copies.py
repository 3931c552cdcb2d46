"""Copies between the pools run on threads, as a GPU's run on streams, and end late.

While the folder in VERIFY_HOLDS has a file `writer`, no write lands. While it has `reader`, the last rank's loads wait.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import aginfer_sglang

_LATE_S = 0.01


def _hold(who):
    time.sleep(_LATE_S)
    while os.path.exists(os.path.join(os.environ["VERIFY_HOLDS"], who)):
        time.sleep(0.005)


def attach():
    import torch
    from sglang.srt.mem_cache import l2_transfer, memory_pool_host
    from sglang.srt.mem_cache.pool_host import dsa, mha, mla

    from aginfer_sglang.adapter.wrap import around
    from aginfer_sglang.host.order import CopyOrder

    stream, event, current = torch.cpu.Stream, torch.cpu.Event, torch.cpu.current_stream
    stream.worker = stream.writes = stream.last = event.job = None

    def queue(job):
        current().last = current().worker.submit(torch.inference_mode()(job))

    def record(self, on=None):
        self.job, self.is_load = (on or current()).last, bool((on or current()).writes)

    def wait(self, _stream=None):
        """A write has taken its rows already, so that nothing need wait for it to be done with them."""
        if self.job and self.is_load:
            self.job.result()

    event.record, event.wait, stream.wait_event = record, wait, lambda _stream, event: event.wait()
    event.query = lambda self: not self.job or self.job.done()
    event.synchronize = lambda self: self.job and self.job.result()

    @around(l2_transfer.L2TransferEngine, "__init__")
    def _(init, engine, *args):
        init(engine, *args)
        for each in (engine.device_to_host_stream, engine.host_to_device_stream):
            each.worker = ThreadPoolExecutor(1)
        engine.host_to_device_stream.writes = engine.device_to_host_stream

    @around(CopyOrder, "_post")
    def _(post, *args):
        queue(lambda: post(*args)) if current().worker else post(*args)

    def copy_rows(src_layers, dst_layers, src_indices, dst_indices, **_):
        is_load = bool(current().writes)
        own_write = is_load and current().writes.last
        taken = None if is_load else [layer[src_indices] for layer in src_layers]

        def copy():
            if own_write:
                own_write.result()
            if not is_load or torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
                _hold("reader" if is_load else "writer")
            for layer, rows in zip(dst_layers, taken or [layer[src_indices] for layer in src_layers], strict=True):
                layer[dst_indices] = rows

        queue(copy)

    torch.cuda._sleep = lambda cycles: queue(lambda: time.sleep(cycles / 1e9))
    for module in (dsa, memory_pool_host, mha, mla):
        module.transfer_kv_direct = copy_rows


def _install(install=aginfer_sglang.install):
    install()
    attach()


aginfer_sglang.install = _install

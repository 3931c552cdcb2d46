"""The CPU platform is made for the tested SGLang. This lets it serve full attention and MLA on 0.5.23 too."""

import sys
from unittest import mock

import aginfer_sglang


def _install(install=aginfer_sglang.install):
    from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler

    hybrid_pool_assembler._state_host_layout = None
    for name in ("sglang.srt.mem_cache.kv.alloc.id_space", "aginfer_sglang.adapter.cpu.linear_attention"):
        sys.modules[name] = mock.Mock()
    install()


aginfer_sglang.install = _install

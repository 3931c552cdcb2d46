"""An MLA model gets SGLang's pool for sparse attention, whose own indexer runs only on a GPU.

The start of each latent is kept in the indexer's pages, and attention reads it from there. So an answer is right only
if both pools are.
"""

import aginfer_sglang

_INDEX_BYTES = 132


def attach():
    import torch
    from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MLATokenToKVPool, unwrap_write_loc

    class Indexed(DSATokenToKVPool):
        def __init__(self, size, **given):
            width = given["kv_lora_rank"] + given["qk_rope_head_dim"]
            super().__init__(size, index_head_dim=128, kv_cache_dim=width, **given)

        def index(self, layer_id):
            return self.get_index_k_with_scale_buffer(layer_id).view(-1, _INDEX_BYTES)

        def set_kv_buffer(self, layer, slots, keys, *rest):
            super().set_kv_buffer(layer, slots, keys, *rest)
            start = keys.flatten(1).view(torch.uint8)[:, :_INDEX_BYTES]
            self.index(layer.layer_id)[unwrap_write_loc(slots)[0]] = start

        def get_key_buffer(self, layer_id):
            keys = super().get_key_buffer(layer_id).clone()
            keys.flatten(1).view(torch.uint8)[:, :_INDEX_BYTES] = self.index(layer_id)[: len(keys)]
            return keys

    MLATokenToKVPool.__new__ = lambda kind, *_, **__: object.__new__(Indexed if kind is MLATokenToKVPool else kind)


def _install(install=aginfer_sglang.install):
    install()
    attach()


aginfer_sglang.install = _install

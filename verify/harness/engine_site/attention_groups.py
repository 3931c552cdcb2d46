"""What data-parallel attention needs beyond the CPU platform: SGLang's own branches for a CPU."""

import aginfer_sglang


def _install(install=aginfer_sglang.install):
    install()
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    group, groups = parallel_state.GroupCoordinator, parallel_state._groups
    group.all_gather_into_tensor = group._all_gather_into_tensor
    group.reduce_scatter_tensor = group._reduce_scatter_tensor
    parallel_state.inplace_all_reduce = lambda tensor, group_name: groups[group_name]().all_reduce(tensor)
    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda _backend: 1


aginfer_sglang.install = _install

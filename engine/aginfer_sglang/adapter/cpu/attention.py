"""Attention in torch, where SGLang has none or has it wrong."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from sglang.kernels.ops.attention import decode_attention, extend_attention
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod

from aginfer_sglang.adapter.wrap import Hook, around

_OFF_IF_NONE = "sinks", "score_mod", "gate_sink", "lse_extend", "lse_out"
_ON_IF_POSITIVE = "logit_cap", "sliding_window_size", "xai_temperature_len"


def attach() -> None:
    around(TorchNativeAttnBackend, "_run_sdpa_forward_extend")(_attend_from_new_tokens)
    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        around(TorchNativeAttnBackend, name)(_attend_by_window_slots)
    # The other methods give the backend whole heads, and it reads only the latent pool.
    AttentionBackendRegistry.register("torch_native", lambda _layer, _batch: AttnForwardMethod.MLA)
    # Only the Triton backend can verify drafts. Its two large kernels take seconds in the interpreter.
    around(extend_attention, "extend_attention_fwd")(_extend)
    around(decode_attention, "decode_attention_fwd")(_decode)


def _attend_from_new_tokens(attend: Hook, backend: Any, *args: Any, **options: Any) -> Any:
    """SGLang's torch attention pads the queries to the whole prompt, so a hit takes as much attention as a miss."""
    query, output, keys, values, slots, requests, lengths, _, new_lengths, encoder_lengths = args
    if not options["causal"] or encoder_lengths is not None:
        return attend(backend, *args, **options)
    window, ends = options["sliding_window_size"], torch.nn.functional.pad(new_lengths.cumsum(0), (1, 0))
    for request, length, new in zip(requests, lengths.tolist(), _slices(ends), strict=True):
        cached = length - len(query[new])
        mask = torch.ones(len(query[new]), length, dtype=torch.bool).tril(cached)
        if window is not None:
            mask = mask.triu(cached - window)
        own = slots[request, :length]
        output[new] = _attend(query[new], _rows(keys, own, 1.0), _rows(values, own, 1.0), options["scaling"], mask)
    return output


def _attend_by_window_slots(attend: Hook, backend: Any, *args: Any, **options: Any) -> Any:
    """SGLang's torch attention writes a sliding layer's pool by that pool's slots, but reads it by the full pool's."""
    if not backend.use_sliding_window_kv_pool or options["sliding_window_size"] is None:
        return attend(backend, *args, **options)
    query, output, keys, values, slots, requests, lengths, *rest = args
    slots = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots[requests, : lengths.max()].long())
    return attend(backend, query, output, keys, values, slots, range(len(requests)), lengths, *rest, **options)


def _extend(interpret: Hook, *args: Any, **options: Any) -> None:
    query, new_keys, new_values, output, keys, values, query_ends, slot_ends, slots, masks, causal = args[:11]
    if not causal or not _is_plain(options):
        interpret(*args, **options)
        return
    mask_starts, _, key_scale, value_scale, scale = args[11:]
    for request, (new, old) in enumerate(zip(_slices(query_ends), _slices(slot_ends), strict=False)):
        all_keys = torch.cat([_rows(keys, slots[old], key_scale), new_keys[new].float()])
        all_values = torch.cat([_rows(values, slots[old], value_scale), new_values[new].float()])
        shape = len(query[new]), len(all_keys)
        if masks is None:
            mask = torch.ones(shape, dtype=torch.bool).tril(shape[1] - shape[0])
        else:
            mask = masks[mask_starts[request] :][: shape[0] * shape[1]].view(shape).bool().clone()
            mask[:, : shape[1] - shape[0]] = True
        output[new] = _attend(query[new], all_keys, all_values, scale, mask)


def _decode(interpret: Hook, *args: Any, **options: Any) -> None:
    if not _is_plain(options):
        interpret(*args, **options)
        return
    query, keys, values, output, slot_ends, slots, *_, scale, key_scale, value_scale = args
    for row, old in zip(range(len(query)), _slices(slot_ends), strict=False):
        context = _rows(keys, slots[old], key_scale), _rows(values, slots[old], value_scale)
        output[row] = _attend(query[row : row + 1], *context, scale)[0]


def _is_plain(options: dict[str, Any]) -> bool:
    used = [options.get(name) is not None for name in _OFF_IF_NONE]
    return not any(used + [(options.get(name) or 0) > 0 for name in _ON_IF_POSITIVE])


def _slices(ends: torch.Tensor) -> Iterator[slice]:
    return (slice(start, end) for start, end in pairwise(ends.tolist()))


def _rows(pool: torch.Tensor, slots: torch.Tensor, scale: float) -> torch.Tensor:
    return pool.flatten(0, -3)[slots.long()].float() * scale


def _attend(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, mask: Any = None) -> Any:
    heads_first = (each.transpose(0, 1)[None] for each in (query.float(), keys, values))
    attended = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True)
    return attended[0].transpose(0, 1)

"""The CPU platform's attention, against SGLang's own."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("sglang")

from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend  # noqa: E402

from aginfer_sglang.adapter.cpu.attention import _attend_from_new_tokens  # noqa: E402


@pytest.mark.parametrize("window", [None, 0, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_attending_from_the_new_tokens_alone_gives_the_same(window, dtype):
    torch.manual_seed(0)
    cached, new = torch.tensor([0, 32, 5]), torch.tensor([9, 1, 20])
    query, keys, values = torch.randn(30, 4, 16), torch.randn(120, 2, 16).to(dtype), torch.randn(120, 2, 8).to(dtype)
    batch = keys, values, torch.randperm(120).view(3, 40), torch.tensor([2, 0, 1]), cached + new, cached, new, None
    options = {"scaling": 0.3, "enable_gqa": True, "causal": True, "sliding_window_size": window}
    backend = TorchNativeAttnBackend.__new__(TorchNativeAttnBackend)
    expected = backend._run_sdpa_forward_extend(query, torch.zeros(30, 4, 8), *batch, **options)
    ours = _attend_from_new_tokens(None, backend, query, torch.zeros(30, 4, 8), *batch, **options)
    torch.testing.assert_close(ours, expected)

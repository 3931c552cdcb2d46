"""The lossy codecs. With a GPU the kernels run on it, and otherwise in Triton's interpreter, in another process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from aginfer_sglang.codec.kernels.lossy import LossyKernels  # noqa: E402
from aginfer_sglang.codec.layout import Layout, Plane, Uncodable  # noqa: E402
from aginfer_sglang.codec.reference import LossyReference  # noqa: E402

# Threads that wait for each other make small operations a hundred times slower on a busy host.
torch.set_num_threads(1)
ON_GPU, IS_INTERPRETED = torch.cuda.is_available(), bool(os.environ.get("TRITON_INTERPRET"))
DEVICE = "cuda" if ON_GPU else "cpu"
CODEC = LossyKernels if ON_GPU else LossyReference
ATTENTION, LATENT = (Plane(2, 128, True), Plane(2, 128, False)), (Plane(1, 576, True),)
PAGE, LAYERS, PAGES = 64, 2, 4
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
CASES = [(8, BF16), (6, BF16), (4, BF16), (6, FP8), (4, FP8), (4, torch.float8_e5m2), (8, torch.float16)]


def slots(*pages):
    return torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE) for page in pages]).to(DEVICE)


class Pools:
    """Pages 3 and 1 go out, and come back as 0 and 2."""

    def __init__(self, bits, dtype, planes=ATTENTION, codec=CODEC, fill=torch.randn):
        torch.manual_seed(0)
        self.layout = Layout(bits, PAGE, LAYERS, planes, dtype.itemsize)
        shapes = [(PAGES * PAGE, plane.heads * plane.head_width) for plane in planes]
        self.rows = [[fill(shape).to(dtype).to(DEVICE) for _ in range(LAYERS)] for shape in shapes]
        self.host = torch.zeros(3, self.layout.page_bytes, dtype=torch.uint8, pin_memory=ON_GPU)
        self.codec = codec(self.layout, self.rows, self.host)

    def numbers(self, *pages):
        return torch.stack([layer.float()[slots(*pages)] for layers in self.rows for layer in layers]).cpu()

    def round_trip(self, source=(3, 1)):
        self.codec.encode(slots(*source), slots(2, 0))
        self.codec.decode(range(LAYERS), slots(0, 2), slots(2, 0))
        return self.numbers(0, 2)


def uneven(shape):
    """Channels of very different sizes and offsets, as keys have."""
    return torch.randn(shape) * torch.logspace(-3, 1, shape[1]) + torch.randn(shape[1]) ** 3


@pytest.mark.parametrize(("bits", "least"), [(8, 1.8), (6, 2.3), (4, 3.4)])
@pytest.mark.parametrize("planes", [ATTENTION, LATENT, (Plane(8, 64, True), Plane(8, 64, False))])
def test_the_same_bytes_hold_more_tokens(bits, least, planes):
    assert Layout(bits, PAGE, 28, planes, BF16.itemsize).gain >= least


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ((8, 64, 1, ATTENTION, 1), "saves nothing"),
        ((6, 1, 1, ATTENTION, 2), "a page of 1"),
        ((6, 64, 1, (Plane(4, 72, True),), 2), "width"),
    ],
)
def test_what_cannot_be_coded_says_why(layout, cause):
    with pytest.raises(Uncodable, match=cause):
        Layout(*layout)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "dtype"), CASES)
@pytest.mark.parametrize("planes", [ATTENTION, LATENT])
def test_no_number_moves_by_more_than_a_step_and_other_pages_not_at_all(bits, dtype, planes):
    pools = Pools(bits, dtype, planes, fill=uneven)
    before = pools.numbers(3, 1)
    error = (pools.round_trip() - before).abs().view(len(planes), LAYERS, 2, PAGE, -1)
    assert pools.numbers(3, 1).equal(before) and not pools.host[1].any() and error.max() > 0
    for plane, errors, numbers in zip(planes, error, before.view(error.shape), strict=True):
        tiles, errors = (each.unflatten(-1, (-1, plane.tile_width)) for each in (numbers, errors))
        low, high = tiles.aminmax(dim=-3 if plane.by_channel else -1, keepdim=True)
        # Half a step for the code, and at most as much again for rounding to the pool's type.
        assert (errors <= 1.001 * (high - low) / (2**bits - 1)).all()


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "dtype"), CASES)
def test_a_hundred_round_trips_leave_a_page_as_one_does(bits, dtype):
    pools = Pools(bits, dtype, fill=uneven)
    first = pools.round_trip()
    assert all(pools.round_trip(source=(0, 2)).equal(first) for _ in range(99))


@pytest.mark.parametrize("bits", [8, 6, 4])
def test_outliers_zeros_and_constant_channels_survive(bits):
    pools = Pools(bits, BF16)
    (keys, _), (values, _) = pools.rows
    keys[:, 0], keys[:, 1], keys[PAGE + 5, 2], keys[PAGE + 6, 2], keys[PAGE + 7, 3] = 0, -7.3, 3e38, -3e38, 1e4
    values[PAGE + 1], values[PAGE + 2, 9] = 0, 1e4
    before, after = pools.numbers(1), pools.round_trip(source=(1, 3))[:, :PAGE]
    assert after.isfinite().all() and after[0, :, :2].equal(before[0, :, :2]) and not after[LAYERS, 1].any()
    for place in ((0, 5, 2), (0, 6, 2), (0, 7, 3), (LAYERS, 2, 9)):
        assert after[place] == before[place]
    assert (after - before)[0, :, 4:].abs().max() < 8 / 2**bits, "an outlier spoils only its own channel"


needs_kernels = pytest.mark.skipif(not ON_GPU and not IS_INTERPRETED, reason="the last test runs it")


@needs_kernels
@pytest.mark.parametrize(
    ("bits", "dtype"), CASES if ON_GPU else [(8, torch.float32), (6, torch.float16), (4, torch.float32)]
)
@pytest.mark.parametrize("planes", [ATTENTION, LATENT])
def test_the_kernels_agree_with_torch(bits, dtype, planes):
    ours, reference = (Pools(bits, dtype, planes, codec, uneven) for codec in (LossyKernels, LossyReference))
    exact, expected = reference.numbers(3, 1), reference.round_trip()
    # Their divisions round differently, so a number that lies midway between two codes may take either.
    assert (ours.round_trip() - exact).abs().mean() <= 1.02 * (expected - exact).abs().mean()
    ours.host.copy_(reference.host)
    for layer in range(LAYERS):
        ours.codec.decode(range(layer, layer + 1), slots(0, 2), slots(2, 0))
    limits = torch.finfo(dtype)
    assert ours.numbers(0, 2).allclose(expected, rtol=limits.eps, atol=max(1e-5, limits.eps * limits.tiny))


@needs_kernels
@pytest.mark.parametrize("staged_pages", [0, 2])
def test_the_kernels_write_the_same_pages_through_a_small_buffer(staged_pages, monkeypatch):
    whole = Pools(6, torch.float16, codec=LossyKernels)
    monkeypatch.setattr(LossyKernels, "staging_bytes", staged_pages * whole.layout.page_bytes)
    pieces = Pools(6, torch.float16, codec=LossyKernels)
    for pools in (whole, pieces):
        pools.codec.encode(slots(3, 0, 1), slots(1, 2, 0).cpu())
        pools.codec.encode(slots(3)[:0], slots(1)[:0].cpu())
    if ON_GPU:
        torch.cuda.current_stream().synchronize()
    assert pieces.host.equal(whole.host) and len(whole.host.unique(dim=0)) == 3 and whole.host.any(dim=1).all()


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU or IS_INTERPRETED, reason="the tests above have run")
def test_the_interpreter_runs_them():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        str(Path(__file__).with_name("test_exact_codec.py")),
        "-k",
        "test_the_kernels",
    ]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "passed" in done.stdout and "skipped" not in done.stdout, done.stdout

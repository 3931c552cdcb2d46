"""The exact codec. With a GPU the kernels run on it. Otherwise test_codec.py runs them in Triton's interpreter."""

import os
import runpy
from pathlib import Path

import pytest

from aginfer.protocol import codec_gain

torch = pytest.importorskip("torch")

from aginfer_sglang.codec import trial  # noqa: E402
from aginfer_sglang.codec.kernels.exact import ExactKernels  # noqa: E402
from aginfer_sglang.codec.layout import ExactLayout, Uncodable  # noqa: E402
from aginfer_sglang.codec.reference import ExactReference, escape_counts  # noqa: E402

ON_GPU, IS_INTERPRETED = torch.cuda.is_available(), bool(os.environ.get("TRITON_INTERPRET"))
LAYOUTS = {
    "attention": ExactLayout(64, 2, (256, 256), 2),
    "latent": ExactLayout(64, 2, (576,), 2),
    "narrower values in small pages": ExactLayout(16, 3, (384, 256), 2),
    "large pages": ExactLayout(256, 2, (64, 64), 2),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
needs_kernels = pytest.mark.skipif(not ON_GPU and not IS_INTERPRETED, reason="test_codec.py runs it")
ONE, ALL_PATTERNS = 127 << 7, torch.arange(2**16).short()


def round_trip(layout, pages, encoder=ExactReference, decoder=ExactReference):
    """`pages` are bits, by page, token and channel of all layers. Returns what came back, and each page's escapes."""
    host = torch.full((len(pages) + 1, layout.page_bytes), 0xA5, dtype=torch.uint8, pin_memory=ON_GPU)
    slots = torch.arange((len(pages) + 1) * layout.page_size).view(-1, layout.page_size)
    here, there = slots[1:].flatten(), slots[:-1].flip(0).flatten()

    def built(kind, pool):
        device = "cuda" if ON_GPU and kind is ExactKernels else "cpu"
        layers = [each.to(device).contiguous() for each in pool.flatten(0, 1).split(layout.widths * layout.layers, 1)]
        planes = len(layout.widths)
        return kind(layout, [layers[plane::planes] for plane in range(planes)], host), layers, device

    codec, _, device = built(encoder, torch.cat([pages[:1], pages]))
    codec.encode(here.to(device), there)
    if ON_GPU:
        torch.cuda.synchronize()
    codec, layers, device = built(decoder, torch.full((len(slots), *pages.shape[1:]), 77, dtype=pages.dtype))
    for some in (range(1, layout.layers), range(1)):
        codec.decode(some, here.to(device), there.to(device))
    back = torch.cat(layers, dim=1).cpu().view(len(slots), *pages.shape[1:])
    assert (back[0] == 77).all() and (host[-1] == 0xA5).all(), "a page beside them was written"
    return back[1:], escape_counts(layout, host, there)


def ones(layout, count=1):
    return torch.full((count, layout.page_size, layout.numbers // layout.page_size), ONE, dtype=torch.int16)


def like_keys(layout, dtype=torch.bfloat16, count=3):
    """Channels of very different sizes, some with an offset, and the first token tiny, as an attention sink's is."""
    torch.manual_seed(0)
    shape = ones(layout, count).shape
    scales = torch.logspace(-4, 3, shape[2] // 4).repeat_interleave(4)
    numbers = (torch.randn(shape) + torch.randn(shape[2]) ** 3) * scales
    numbers[0, 0] /= 100
    return numbers.to(dtype).view({2: torch.int16, 4: torch.int32}[dtype.itemsize])


def with_escapes(layout, count):
    """In as few tiles as can hold them, but for each channel's first token, which sets its base."""
    page = ones(layout)
    page[0, 1:] = torch.where(torch.arange(page[0, 1:].numel()) < count, 3 << 7, ONE).view(-1, layout.page_size - 1).T
    return page


@pytest.mark.parametrize("page_size", [16, 32, 64, 128, 256])
@pytest.mark.parametrize(("layers", "widths"), [(28, (512, 512)), (61, (576,)), (64, (128, 128)), (30, (192, 192))])
def test_the_same_bytes_hold_the_tokens_that_plans_count_on(page_size, layers, widths):
    layout = ExactLayout(page_size, layers, widths, 2)
    assert 1.3 <= codec_gain("exact") <= layout.gain < 1.304
    assert layout.reserve / layout.numbers > (0.0045 if page_size >= 64 and widths[0] % 128 == 0 else 0.0025)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [((1, 28, (512,), 2), "a page of 1"), ((64, 28, (72, 72), 2), "tiles"), ((16, 1, (16,), 2), "saves nothing")],
)
def test_what_cannot_be_coded_says_why(layout, cause):
    with pytest.raises(Uncodable, match=cause):
        ExactLayout(*layout)


@every_layout
def test_every_pattern_comes_back(layout):
    pages = trial.sample_pages(layout)[:-1]
    back, escapes = round_trip(layout, pages)
    assert len(pages.unique()) == 2**16 and back.equal(pages) and 0 < escapes.max() <= layout.reserve


def test_every_pattern_comes_back_at_every_distance_below_its_base():
    """Beside each pattern, its channel holds only a number whose exponent is larger by so much, or an infinity."""
    layout = ExactLayout(64, 1, (2048,), 2)
    distances = torch.tensor([0, 1, 13, 14, 15, 16, 255], dtype=torch.int16)[:, None]
    bases = ((ALL_PATTERNS >> 7 & 255) + distances).clamp(max=255) << 7
    # A channel takes 32 patterns, or just one if they escape. Patterns that follow each other share an exponent.
    near = torch.stack([ALL_PATTERNS.expand_as(bases[:4]), bases[:4]], dim=2).view(-1, 2048, 64).mT
    back, escapes = round_trip(layout, near)
    assert back.equal(near) and not escapes.any()

    far = bases[4:].view(-1, 512, 1).repeat(1, 1, 64)
    far[:, :, 5] = ALL_PATTERNS.repeat(3).view(-1, 512)
    far = torch.nn.functional.pad(far, (0, 0, 0, 2048 - 512)).mT
    back, escapes = round_trip(layout, far)
    assert back.equal(far) and escapes.max() == 512 <= layout.reserve


@every_layout
def test_keys_of_every_size_fit(layout):
    pages = like_keys(layout)
    back, escapes = round_trip(layout, pages)
    assert back.equal(pages) and 0 < escapes.max() < layout.reserve / 2


def test_zeros_and_subnormals_never_escape():
    pages = like_keys(layout := LAYOUTS["attention"])
    pages[0, ::2], pages[1, 1:], pages[2] = 0, -(2**15) + 1, 0
    pages[0, 1::2] = ONE
    back, escapes = round_trip(layout, pages)
    assert back.equal(pages) and not escapes.any()


def test_float32_comes_back_whole():
    layout = ExactLayout(16, 2, (32, 32), 4)
    pages = like_keys(layout, torch.float32)
    pages[1, 3, 7], pages[1, 4, 8], pages[2, 5, 9] = 1, -(2**31), 0x00800001
    back, escapes = round_trip(layout, pages)
    assert back.equal(pages) and escapes.any() and layout.gain > 1.1


@every_layout
def test_a_full_reserve_comes_back_and_one_more_escape_marks_that_page_alone(layout):
    counts = [layout.reserve, layout.reserve + 1, 1]
    pages = torch.cat([with_escapes(layout, count) for count in counts])
    back, escapes = round_trip(layout, pages)
    assert escapes.tolist() == counts and back[::2].equal(pages[::2])


@needs_kernels
@every_layout
@pytest.mark.parametrize(("encoder", "decoder"), [(ExactKernels, ExactReference), (ExactReference, ExactKernels)])
def test_the_kernels_and_torch_read_each_others_pages(layout, encoder, decoder):
    pages = torch.cat([with_escapes(layout, layout.reserve), trial.sample_pages(layout)])
    back, escapes = round_trip(layout, pages, encoder, decoder)
    assert back[:-1].equal(pages[:-1]) and escapes.equal(round_trip(layout, pages)[1]) and escapes[-1] > layout.reserve


@needs_kernels
def test_the_kernels_pass_their_trial_through_a_small_buffer_and_a_wrong_one_does_not(monkeypatch):
    layout, device = LAYOUTS["attention"], torch.device("cuda" if ON_GPU else "cpu")
    monkeypatch.setattr(ExactKernels, "staging_bytes", layout.page_bytes)
    trial.round_trip(layout, device)
    decode = ExactKernels.decode
    monkeypatch.setattr(ExactKernels, "decode", lambda self, layers, *slots: decode(self, range(1), *slots))
    with pytest.raises(ValueError, match="came back changed"):
        trial.round_trip(layout, device)


@pytest.mark.slow
@pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter compiles nothing")
def test_they_compile_for_a_gpu_with_wide_accesses_and_no_spills():
    readings = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/kv_kernels.py"))["readings"]
    encode, decode = readings(ExactLayout(64, 28, (512, 512), 2), 90)
    assert encode.spilled_bytes == decode.spilled_bytes == 0 and decode.registers <= 80
    # A thread moves 64 numbers, as 128 bytes plain or 96 coded.
    assert (decode.wide_loads, decode.wide_stores, encode.wide_stores) == (6, 8, 6)

"""What changes the name of an engine's disk pages, on SGLang's own list of options."""

import json
import os
import time
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest

server_args = pytest.importorskip("sglang.srt.server_args")

from aginfer_sglang.adapter.harmless import HARMLESS_OPTIONS  # noqa: E402
from aginfer_sglang.adapter.inputs import inputs_of  # noqa: E402
from aginfer_sglang.store.identity import EngineName  # noqa: E402

DEFAULTS = msgspec.structs.asdict(server_args.ServerArgs(model_path="m"))
LARGE_BYTES = 5 << 20


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(bytes(LARGE_BYTES))
    return folder


@pytest.fixture
def name_of(model):
    def name_of(config=None, kv_dtype="bfloat16", while_loading=lambda: None, **changes):
        options = DEFAULTS | {"model_path": str(model)} | changes
        pool = SimpleNamespace(get_kvcache=lambda: SimpleNamespace(dtype=kv_dtype))
        context = SimpleNamespace(
            server_args=SimpleNamespace(resolved_dict=lambda: options, random_seed=options["random_seed"]),
            params=SimpleNamespace(token_to_kv_pool_allocator=pool),
            model_config=SimpleNamespace(
                hf_config=SimpleNamespace(to_dict=lambda: config),
                **{key: options[key] for key in ("model_path", "revision", "dtype", "quantization")},
            ),
        )
        name = EngineName()
        while_loading()
        name.on_load(partial(inputs_of, context), str(model / "kv"))
        return name.text

    return name_of


def rewrite_keeping_size_and_time(path, at=0):
    before = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"\x07", at)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_only_options_that_are_listed_as_harmless_keep_the_name(name_of, monkeypatch):
    monkeypatch.setattr("aginfer_sglang.adapter.inputs._versions", dict)
    monkeypatch.setattr("aginfer_sglang.store.stamps._stamp", lambda *_: "")
    values = {"lora_paths": [{"lora_path": "nowhere"}]}
    first = name_of()
    kept = {name for name in [*DEFAULTS, "a_new_option"] if name_of(**{name: values.get(name, "other")}) == first}
    assert kept == HARMLESS_OPTIONS


def test_the_resolved_model_and_the_pools_dtype_count(name_of):
    assert len({name_of(), name_of(config={"rope_theta": 1}), name_of(kv_dtype="float8_e4m3fn")}) == 3


def test_sglangs_version_counts(name_of, tmp_path, monkeypatch):
    first = name_of()
    (info := tmp_path / "sglang-9.9.dist-info").mkdir()
    (info / "METADATA").write_text("Name: sglang\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert name_of() != first


@pytest.mark.parametrize(
    ("variable", "counts"),
    [
        *((name, True) for name in ("SGLANG_A_NEW_SWITCH", "NVIDIA_TF32_OVERRIDE", "FLASHINFER_NVFP4_4OVER6")),
        *((name, False) for name in ("SGLANG_RUN_ID", "SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE", "INVOCATION_ID")),
    ],
)
def test_variables(name_of, monkeypatch, variable, counts):
    first = name_of()
    monkeypatch.setenv(variable, "other")
    assert (name_of() != first) == counts


@pytest.mark.parametrize("at", [70_000, LARGE_BYTES - 1], ids=["between samples", "in a sample"])
def test_other_weights_of_the_same_size_and_time(name_of, model, at):
    first = name_of()
    rewrite_keeping_size_and_time(model / "model.safetensors", at)
    assert name_of() == name_of() != first


def started_on(folder):
    name = EngineName()
    name.on_load(lambda _files: {"weights": 1}, str(folder))
    return name


def test_an_attempt_to_update_retires_the_name_for_every_later_start(tmp_path):
    seen = set()
    for count in (1, 2, 3):
        name = started_on(tmp_path)
        assert started_on(tmp_path).text == name.text and name.text not in seen
        seen.add(name.text)
        name.on_update(keeps_memory=False)
        while len([*tmp_path.iterdir()]) < count:
            time.sleep(0.001)


def test_the_ranks_of_a_run_agree_on_each_name_and_no_name_comes_twice():
    def names_in(run):
        name = EngineName()
        steps = partial(name.on_start, run), *(partial(name.on_update, keeps_memory=False), name.on_flush) * 2
        return [step() or name.text for step in steps]

    assert names_in("one") == names_in("one") and len({*names_in("one"), *names_in("other")}) == 10


@pytest.mark.parametrize("has_other_store", [False, True])
@pytest.mark.parametrize("keeps_memory", [False, True])
def test_requests_keep_a_new_namespace_while_old_kv_is_within_reach(keeps_memory, has_other_store):
    name, seen = EngineName(), {""}
    for _ in range(2):
        name.on_update(keeps_memory=keeps_memory, has_other_store=has_other_store)
        assert (name.namespace not in seen) == (has_other_store or not keeps_memory)
        seen.add(before := name.namespace)
        name.on_flush()
        assert name.namespace == (before if has_other_store else "")


def test_a_disk_that_is_attached_after_an_update_does_not_get_the_first_weights_name(tmp_path):
    name = EngineName()
    name.on_update(keeps_memory=False)
    name.on_flush()
    name.on_load(lambda _files: {"weights": 1}, str(tmp_path))
    assert name.text != started_on(tmp_path).text


def test_subfolders_count_but_for_the_disk_tier_and_hidden_ones(name_of, model):
    first = name_of()
    for folder, counts in (("kv", False), (".cache", False), ("__pycache__", False), ("shards", True)):
        (model / folder).mkdir()
        (model / folder / "file").touch()
        assert (name_of() != first) == counts


@pytest.mark.parametrize("option", ["quantization_param_path", "model_loader_extra_config"])
def test_a_file_that_an_option_names_counts_by_its_contents(name_of, tmp_path, option):
    (scales := tmp_path / "scales.json").write_text("1.0")
    options = {option: str(scales) if option.endswith("path") else json.dumps({"scales": [str(scales)]})}
    first = name_of(**options)
    scales.write_text("1.0")
    assert name_of(**options) == first
    scales.write_text("2.0")
    assert name_of(**options) != first


def test_every_byte_of_an_adapter_counts(name_of, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_model.safetensors").write_bytes(bytes(LARGE_BYTES))
    options = {"lora_paths": [{"lora_path": str(adapter)}], "lora_target_modules": {"q_proj", "v_proj"}}
    first = name_of(**options)
    assert name_of(**options) == first
    rewrite_keeping_size_and_time(adapter / "adapter_model.safetensors", 70_000)
    assert name_of(**options) != first


def test_dummy_weights_go_by_a_seed_that_was_typed(name_of):
    names = [name_of(load_format="dummy", random_seed=seed) for seed in (None, None, 1, 2)]
    assert names[0] == names[1] and len(set(names)) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"load_format": "remote_instance"},
        {"load_format": "dummy", "quantization": "awq"},
        {"weight_cache_mode": "client"},
        {"model_path": "s3://bucket/model"},
    ],
    ids=str,
)
def test_weights_that_no_file_vouches_for_never_get_a_name_twice(name_of, options):
    assert name_of(**options) != name_of(**options)


def test_weights_that_change_while_they_load_do_not_lend_their_name_to_the_old_ones(name_of, model):
    def retrain():
        # A file's times come from a coarser clock, which may lag by a tick.
        started_at = time.time()
        while weights.stat().st_ctime < started_at:
            weights.write_bytes(b"new")

    weights = model / "model.safetensors"
    assert name_of(while_loading=retrain) != name_of()

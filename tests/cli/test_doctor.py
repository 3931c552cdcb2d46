import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from aginfer.cli.doctor.caches import check_caches
from aginfer.cli.doctor.folders import check_folders
from aginfer.cli.doctor.memory import available_bytes, check_memory
from aginfer.cli.doctor.runtime import Gpu, Torch, check_gpus
from aginfer.cli.doctor.system import check_driver, check_glibc, check_shared_memory
from aginfer.cli.doctor.versions import check_versions
from aginfer.cli.launch.engine import EngineOptions, engine_command
from aginfer.errors import DeploymentError
from aginfer.protocol import SGLANG_VERSION
from harness.gpus import BROKEN_DRIVER, nvidia_smi

KEY = "c" + "k7" * 26
GIB = 1 << 30


@pytest.fixture
def inductor(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    (tmp_path / "inductor/k7").mkdir(parents=True)
    return tmp_path / "inductor/k7"


def failures(findings):
    return [finding for finding in findings if finding.level == "FAIL"]


@pytest.mark.parametrize(
    ("suffix", "content"), [(".py", b""), (".py", b"\0" * 9), (".best_config", b'{"XBLOCK": 1'), (".so", b"\x7fELF")]
)
def test_damaged_inductor_file_is_named(inductor, suffix, content):
    (file := inductor / (KEY + suffix)).write_bytes(content)
    (failure,) = failures(check_caches())
    assert "Inductor" in failure.cause and failure.fix == f"rm -r {file}" and not failure.is_certain


def test_binary_is_damaged_only_once_it_is_cut(inductor):
    file = Path(shutil.copy(sys.executable, inductor / f"{KEY}.so"))
    assert not failures(check_caches())
    os.truncate(file, file.stat().st_size - 1)
    assert failures(check_caches())


def test_files_that_share_the_folder_are_not_judged(inductor):
    (inductor / "__init__.py").touch()
    (inductor / "notes.json").write_text("not JSON")
    (inductor / f"{KEY}.lock").touch()
    assert not failures(check_caches())


def test_empty_variable_stops_only_a_gpu_start(monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "")
    assert [failures(check_folders((), gpu=gpu))[0].is_certain for gpu in (True, False)] == [True, False]


def test_unwritable_model_cache_only_warns_and_nothing_is_created(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HF_HOME", str(tmp_path / "file"))
    assert [finding.level for finding in check_folders([tmp_path / "new/kv"], gpu=True)] == ["warn"]
    assert os.listdir(tmp_path) == ["file"]
    assert "--disk-dir" in failures(check_folders([tmp_path, tmp_path / "file/kv"], gpu=False))[0].fix


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, version, *needs):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in needs)]
        (folder / "METADATA").write_text("\n".join(lines))

    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    return install


def test_versions_are_judged_by_their_own_metadata(install):
    install("sglang", SGLANG_VERSION, "torch==2.15.0", "transformers==5.19.0", "triton<1; extra == 'old'", "numpy")
    install("torch", "2.15.0+cu130", "triton~=3.8.0")
    install("triton", "3.5.1")
    assert [finding.cause for finding in check_versions(gpu=True)] == [
        f"sglang {SGLANG_VERSION} needs transformers==5.19.0, and none is installed",
        "torch 2.15.0+cu130 needs triton~=3.8.0, and 3.5.1 is installed",
    ]


def test_another_sglang_is_a_warning(install):
    install("sglang", "9.0")
    (finding,) = check_versions(gpu=True)
    assert finding.level == "warn" and "gated" in str(finding)


@pytest.mark.usefixtures("install")
def test_missing_sglang_gives_the_install_command():
    (finding,) = check_versions(gpu=True)
    assert finding.level == "FAIL" and f"pip install sglang=={SGLANG_VERSION} --extra-index-url" in finding.fix


@pytest.mark.parametrize(
    ("flags", "free_gib", "gpu_gib", "level", "words"),
    [
        ("--hicache-size 50 --log-level info", 64, 80, "ok", "58.0 GB"),
        ("--hicache-size=50 --tp 2", 64, 0, "FAIL", "--hicache-size 28 or less"),
        ("--hicache-size=50 --tp 2 --nnodes 2", 64, 0, "ok", "58.0 GB"),
        ("", 9, 0, "FAIL", "no room"),
        ("", 64, 80, "warn", "will be shrunk"),
        ("--dp-size 8", 652, 140, "warn", "shrunk to about 524 GB"),
        ("--dp-size 8 --hicache-host-memory-fraction 0.5", 2048, 140, "warn", "shrunk to about 1039 GB"),
        ("--dp-size 8 --hicache-size 110", 652, 140, "FAIL", "--hicache-size 86 or less"),
        ("--hicache-ratio 4", 128, 80, "warn", "may not fit"),
        ("--hicache-size lots", 64, 0, "FAIL", "lots"),
    ],
)
def test_dram_tier_against_host_memory(flags, free_gib, gpu_gib, level, words):
    finding = check_memory(flags.split(), free_gib * GIB, gpu_gib * GIB)
    assert finding.level == level and words in str(finding)


def test_available_memory_is_within_the_machine():
    assert 0 < available_bytes() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("architectures", "sm", "level"),
    [
        ("sm_80 sm_90", 89, "ok"),
        ("sm_86 sm_90", 80, "FAIL"),
        ("sm_80 sm_90", 120, "FAIL"),
        ("sm_90 compute_90", 120, "ok"),
        ("sm_75 compute_90", 70, "FAIL"),
        ("sm_100a", 103, "FAIL"),
        ("sm_100f", 103, "ok"),
    ],
)
def test_gpu_against_the_code_in_torch(architectures, sm, level):
    finding = check_gpus(Torch("2.15.0", "13.0", architectures.split(), [Gpu("A card", sm, GIB)]))
    assert finding.level == level and f"sm_{sm}" in finding.cause


def test_a_cpu_engine_fits_a_small_machine():
    assert check_memory([], 4 * GIB, gpu=False).level == "ok"


@pytest.mark.parametrize(
    ("output", "status", "level", "words"),
    [
        ("GPU 0: H200 | Driver Version: 580.65.06  CUDA Version: 13.0 |", 0, "ok", "CUDA 13.0"),
        ("GPU 0: H200 | Driver Version: 570.86.10  CUDA Version: 12.8 |", 0, "FAIL", "driver 580 or later"),
        ("GPU 0: H200 | CUDA Version: N/A |", 0, "warn", "does not say"),
        ("No devices were found", 6, "FAIL", "No devices were found"),
        (BROKEN_DRIVER, 18, "FAIL", BROKEN_DRIVER),
    ],
)
def test_driver_by_what_nvidia_smi_says(output, status, level, words):
    with mock.patch.dict(os.environ, nvidia_smi(output, status)):
        finding = check_driver()
    assert finding.level == level and words in str(finding)


def test_a_broken_driver_stops_a_gpu_engine_and_is_named_by_an_automatic_one(capsys):
    options = EngineOptions("m", "127.0.0.1", 1, "http://127.0.0.1:2", "auto", 0, (), None, "none", None, ())
    with mock.patch.dict(os.environ, nvidia_smi(BROKEN_DRIVER, 18)):
        assert engine_command(options)[1]["SGLANG_PLATFORM"] == "aginfer_cpu"
        with pytest.raises(DeploymentError, match=BROKEN_DRIVER):
            engine_command(replace(options, device="gpu"))
    assert f"serving on the CPU, since nvidia-smi fails with status 18: {BROKEN_DRIVER}" in capsys.readouterr().err


def test_old_or_other_c_library_fails():
    libraries = ("glibc", "2.34"), ("glibc", "2.31"), ("glibc", "2.4"), ("", "")
    assert [check_glibc(*library).level for library in libraries] == ["ok", "FAIL", "FAIL", "FAIL"]


def test_dockers_default_shared_memory_fails():
    assert "--shm-size" in check_shared_memory(64 << 20).fix and check_shared_memory(8 * GIB).level == "ok"

"""The plan reads a model's files from anywhere, and refuses bad ones and bad flags."""

import json
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from click.testing import CliRunner

from aginfer.cli import main
from aginfer.lab.plan.hub import Checkpoint, read_checkpoint
from planning import CONFIG, MACHINE

FILES = {
    "config.json": {"a": 1},
    "hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}},
    "model.safetensors.index.json": {"metadata": {"total_size": 73}},
}
CHECKPOINT = Checkpoint({"a": 1}, {"quant_algo": "FP8"}, 73)


def write_files(folder, files, encoding="utf-8"):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1), encoding, newline="\r\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    write_files(tmp_path, FILES | {"other.json": {"b": 2}}, encoding)
    assert read_checkpoint(str(tmp_path)) == read_checkpoint(str(tmp_path / "config.json")) == CHECKPOINT
    assert read_checkpoint(str(tmp_path / "other.json")) == Checkpoint({"b": 2})


def test_a_name_is_read_from_the_local_cache(tmp_path, monkeypatch):
    folder = tmp_path / "models--some--model"
    write_files(folder / "snapshots" / "1", FILES)
    write_files(folder / "refs", {"main": 1})
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert read_checkpoint("some/model") == CHECKPOINT


def test_a_name_is_read_from_the_hub(tmp_path, monkeypatch):
    write_files(tmp_path / "some/model/resolve/main", FILES)
    write_files(tmp_path / "some/bare/resolve/main", {"config.json": {"a": 1}})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as hub:
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        found = read_checkpoint("some/model"), read_checkpoint("some/bare")
        hub.shutdown()
    assert found == (CHECKPOINT, Checkpoint({"a": 1}))


@pytest.mark.parametrize(
    ("content", "said"),
    [(None, "Cannot read"), (CONFIG.read_bytes()[:60], "not valid JSON"), (b"[]", "not a JSON object")],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, content, said):
    if content:
        (tmp_path / "config.json").write_bytes(content)
    done = CliRunner().invoke(main, ["plan", "--model", str(tmp_path), *MACHINE])
    assert done.exit_code == 1 and said in done.stderr and "config.json" in done.stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--gpu", "H200"), "needs --model, --ram-gb"),
        (("--model", "m", *MACHINE, "--disk-gb", "nan"), "not a finite number"),
        (("--model", "m", *MACHINE, "--gpus", "0"), "--gpus"),
        (("--model", "m", *MACHINE, "--speculative-accept-length", "9"), "--speculative-accept-length"),
        (("--model", "m", *MACHINE, "--plot", "plan.txt"), "must end in"),
        (("--model", "./absent", *MACHINE), "no file or folder"),
        (("--model", str(CONFIG), *MACHINE, "--trace", str(CONFIG)), "expected a WEKA program"),
        (("--url", "http://127.0.0.1:1", "--gpus", "8"), "--gpus is of no use without --gpu"),
        (("--url", "http://me:secret@127.0.0.1:1"), "no user, password or query"),
    ],
)
def test_bad_flags_are_refused_with_their_cause(flags, said):
    done = CliRunner().invoke(main, ["plan", *flags])
    assert done.exit_code and said in done.stderr and "secret" not in done.stderr

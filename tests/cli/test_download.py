"""How a CPU engine gets a model by its name."""

import pytest

from aginfer_sglang.adapter.launch import _download

hub = pytest.importorskip("huggingface_hub")


@pytest.fixture
def fetched(monkeypatch):
    fetched = set()

    def download(model, name, revision):
        fetched.add(name)
        return f"/cache/{model}/{revision}/{name}"

    monkeypatch.setattr(hub, "hf_hub_download", download)
    return fetched


def unreachable(*_, **__):
    raise OSError("offline")


def test_the_revision_that_was_asked_for_is_fetched_without_other_formats(fetched, monkeypatch):
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: ["model.safetensors", "onnx/model.onnx"])
    assert _download("org/m", ["--port", "1", "--revision=v2"]) == "/cache/org/m/v2"
    assert fetched == {"config.json", "model.safetensors"}


def test_offline_the_cache_serves_and_an_empty_one_is_a_refusal(fetched, monkeypatch, capsys):
    monkeypatch.setattr(hub, "list_repo_files", unreachable)
    assert _download("org/m", []) == "/cache/org/m/None"
    monkeypatch.setattr(hub, "hf_hub_download", unreachable)
    with pytest.raises(SystemExit, match="78"):
        _download("org/m", [])
    assert "org/m is not a folder, and cannot be downloaded: offline" in capsys.readouterr().err

"""What tells of users' prompts is for its owner alone, under the usual umask."""

import ctypes
import os
import stat

import pytest

from aginfer.errors import DeploymentError
from aginfer.proxy.records import Recorder, _append
from aginfer.recording import LINE_START
from aginfer.status.metrics import Metrics
from aginfer_sglang.store.folder import Folder
from aginfer_sglang.store.lru import Share
from aginfer_sglang.store.store import Page, PageStore

PAGE = f"{'a' * 16}-{'b' * 64}_model_0_1.bin"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(*paths):
    return [stat.S_IMODE(path.stat().st_mode) for path in paths]


def count(path):
    folder = Folder(path, "d" * 16)
    folder.claim()
    list(folder.files())
    folder.release()


@pytest.mark.parametrize("is_old", [False, True])
def test_a_recording_and_its_salt(tmp_path, is_old):
    path = tmp_path / "traffic.jsonl"
    if is_old:
        path.write_text(LINE_START)
    with Recorder(path, Metrics()):
        assert modes(*tmp_path.iterdir()) == [0o600, 0o600]


def test_a_recording_that_begins_again_after_it_was_moved_away(tmp_path):
    _append(tmp_path / "traffic.jsonl", b"{}")
    assert modes(tmp_path / "traffic.jsonl") == [0o600]


def test_a_file_that_is_not_a_recording_keeps_its_mode(tmp_path):
    (path := tmp_path / "notes").write_text("Dear diary")
    with pytest.raises(DeploymentError), Recorder(path, Metrics()):
        pass
    assert modes(path) == [0o644]


def test_old_pages_and_their_folder(tmp_path):
    (folder := tmp_path / "kv").mkdir()
    files = folder / PAGE, folder / f".{'c' * 32}.tmp"
    for file in files:
        file.touch()
    count(folder)
    assert modes(folder, *files) == [0o700, 0o600, 0o600]


def test_a_folder_with_other_uses_keeps_its_mode(tmp_path, caplog):
    (folder := tmp_path / "shared").mkdir()
    files = folder / PAGE, folder / "pytorch_model.bin"
    for file in files:
        file.touch()
    count(folder)
    assert modes(folder, *files) == [0o755, 0o600, 0o644] and "a folder of its own" in caplog.text


def test_a_folder_that_all_may_write_to_keeps_its_mode(tmp_path):
    tmp_path.chmod(0o1777)
    count(tmp_path)
    assert modes(tmp_path) == [0o1777]


def test_what_a_link_named_as_a_page_points_to_keeps_its_mode(tmp_path):
    (folder := tmp_path / "kv").mkdir()
    (other := tmp_path / "other").touch()
    (folder / PAGE).symlink_to(other)
    count(folder)
    assert modes(other) == [0o644]


def test_new_pages_and_their_folder(tmp_path):
    store, byte = PageStore(tmp_path / "kv", "d" * 16, Share(1 << 20)), ctypes.c_char()
    while not all(store.write([Page("key", "d" * 16)], [[(ctypes.addressof(byte), 1)]])):
        assert store.fault is None
    store.close()
    assert modes(tmp_path / "kv", *(tmp_path / "kv").iterdir()) == [0o700, 0o600, 0o600]

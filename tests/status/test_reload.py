import asyncio
import os
from pathlib import Path

import pytest

from aginfer.errors import DeploymentError
from aginfer.status import reload
from aginfer.status.reload import ClassesReloader
from harness.config_maps import project


def named(*names):
    return "".join(f'[[class]]\nname = "{name}"\n' for name in names)


class Watched:
    def __init__(self, path):
        self.applied = []
        self.reloader = ClassesReloader(path, lambda classes: self.applied.append(list(classes.by_name)))

    def after(self, checks):
        for _ in range(checks):
            asyncio.run(self.reloader.check())
        return self.applied

    @property
    def metric(self):
        (family,) = self.reloader.collect()
        return family.samples[0].value


def in_place(path, text):
    path.write_text(text)


def by_rename(path, text):
    path.with_name("draft").write_text(text)
    path.with_name("draft").replace(path)


def as_a_config_map(path, text):
    project(path.parent, {path.name: text})


@pytest.fixture
def path(tmp_path):
    (tmp_path / "classes.toml").write_text(named("a"))
    return tmp_path / "classes.toml"


@pytest.mark.parametrize("write", [in_place, by_rename, as_a_config_map])
def test_a_change_is_read_once_however_it_is_saved(tmp_path, write):
    write(path := tmp_path / "classes.toml", named("a"))
    watched = Watched(path)
    assert watched.after(3) == [["a"]]
    write(path, named("b", "c"))
    assert watched.after(5) == [["a"], ["b", "c"]]


def test_a_swapped_file_of_the_same_size_and_date_is_read(tmp_path):
    as_a_config_map(path := tmp_path / "classes.toml", named("a"))
    watched, before = Watched(path), path.stat()
    as_a_config_map(path, named("b"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert watched.after(2) == [["a"], ["b"]]


def test_a_file_that_is_still_growing_is_not_applied(path):
    watched = Watched(path)
    for names in ("bc", "bcd", "bcde"):
        path.write_text(named(*names))
        assert watched.after(1) == [["a"]]
    assert watched.after(1) == [["a"], [*"bcde"]]


def test_a_file_that_changes_while_it_is_read_is_read_again(path, monkeypatch):
    def read_and_grow(_):
        monkeypatch.undo()
        half = reload.read_classes(path)
        path.write_text(named(*"bcd"))
        return half

    watched = Watched(path)
    path.write_text(named(*"bc"))
    monkeypatch.setattr(reload, "read_classes", read_and_grow)
    assert watched.after(4) == [["a"], [*"bcd"]]


def test_sighup_reads_at_once(path):
    watched = Watched(path)
    path.write_text(named(*"bc"))
    watched.reloader.ask()
    assert watched.after(1) == [["a"], [*"bc"]] == watched.after(3)


@pytest.mark.parametrize(
    ("spoil", "place"),
    [
        (lambda path: path.write_text(named("a") + 'sk-secret = "a"\n'), "classes.toml, line 3. "),
        (lambda path: path.write_bytes(b""), "classes.toml, line 1. "),
        (lambda path: path.write_text(named("a"), "utf-16"), "classes.toml, line 1. "),
        (lambda path: path.unlink(), "cannot read"),
    ],
)
def test_a_bad_file_keeps_the_old_classes_and_shows_until_it_is_mended(path, spoil, place):
    watched = Watched(path)
    assert watched.reloader.fault is None and watched.metric == 0
    spoil(path)
    assert watched.after(4) == [["a"]] and watched.metric == 1
    assert place in watched.reloader.fault and "sk-secret" not in watched.reloader.fault
    path.write_text(named("b"))
    assert watched.after(2) == [["a"], ["b"]]
    assert watched.reloader.fault is None and watched.metric == 0


def test_a_bad_file_stops_start_up(path):
    path.write_text("")
    with pytest.raises(DeploymentError):
        Watched(path)


def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    with open(reading, "rb"):
        os.write(writing, named("a").encode())
        os.close(writing)
        watched = Watched(Path(f"/dev/fd/{reading}"))
        os.utime(reading, (1, 1))
        assert watched.after(3) == [["a"]] and watched.reloader.fault is None

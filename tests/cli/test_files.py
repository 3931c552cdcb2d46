import os
import re
from pathlib import Path

from click.testing import CliRunner

from aginfer.cli import main

ROOT = Path(__file__).parents[2]


def files(folder):
    return CliRunner().invoke(main, ["files", str(folder)])


def test_it_writes_every_such_file_that_the_docs_name(tmp_path):
    assert files(folder := tmp_path / "a new folder").exit_code == 0
    manual = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    named = set(re.findall(r"(?<![\w/-])((?:deploy|examples)/[\w/*.-]*\.\w+|requirements[\w-]*\.lock)", manual))
    assert len(named) > 5 and [name for name in named if not any(folder.glob(name))] == []
    assert os.access(folder / "deploy/gateway/launch", os.X_OK) and (folder / "deploy/.helmignore").exists()


def test_a_second_run_restores_what_is_missing(tmp_path):
    files(tmp_path)
    (tmp_path / "requirements.lock").unlink()
    assert files(tmp_path).exit_code == 0 and (tmp_path / "requirements.lock").exists()


def test_an_edited_file_is_kept_and_nothing_is_written(tmp_path):
    (edited := tmp_path / "examples/classes.toml").parent.mkdir()
    edited.write_text("mine")
    result = files(tmp_path)
    assert result.exit_code == 1 and str(edited) in result.output
    assert edited.read_text() == "mine" and not (tmp_path / "deploy").exists()


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "deploy").touch()
    result = files(tmp_path)
    assert result.exit_code == 1 and f"cannot write {tmp_path}/deploy" in result.output

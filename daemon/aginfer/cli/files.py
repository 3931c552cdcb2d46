"""`aginfer files`: the files that the docs' commands use, for an install that has no clone beside it."""

import filecmp
import shutil
from pathlib import Path

import click

_PACKAGE = Path(__file__).parents[1]
_NAMES = "deploy", "examples", "requirements.lock", "requirements-cpu.lock"
"""pyproject.toml puts the same into the wheel."""


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
def files(folder: Path) -> None:
    """Write deploy/, examples/ and the lock files into FOLDER, or into this one.

    The docs' commands then work there as they do in a clone. If that would change a file, nothing is written.
    """
    root = _PACKAGE / "files" if (_PACKAGE / "files").is_dir() else _PACKAGE.parents[1]
    found = (path for name in _NAMES for path in (root / name, *(root / name).rglob("*")))
    sources = {folder / path.relative_to(root): path for path in found if path.is_file() and path.suffix != ".pyc"}
    try:
        present = {path for path in sources if path.exists() or path.is_symlink()}
        if changed := sorted(str(path) for path in present if not filecmp.cmp(path, sources[path], shallow=False)):
            raise click.ClickException(
                f"these differ from this release's, so give another folder: {', '.join(changed)}"
            )
        for path in sorted(sources.keys() - present):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(sources[path], path)
    except OSError as error:
        raise click.ClickException(f"cannot write {error.filename}: {error.strerror}") from None
    click.echo(f"{folder.absolute()} has {', '.join(_NAMES)}")

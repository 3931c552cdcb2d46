"""A ConfigMap's volume, as the kubelet writes it."""

import shutil
import tempfile
from pathlib import Path


def project(folder, files):
    """Each file is a link through `..data`, which one rename turns to a new folder. The old folder is deleted."""
    current, fresh = folder / "..data", Path(tempfile.mkdtemp(prefix="..", dir=folder))
    old = current.resolve() if current.exists() else None
    for name, text in files.items():
        (fresh / name).write_text(text)
    (folder / "..data_tmp").symlink_to(fresh.name)
    (folder / "..data_tmp").replace(current)
    for name in files:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    if old:
        shutil.rmtree(old)

"""Finds a model's config.json: in a folder, in the local cache of Hugging Face, or on its hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

import httpx

from aginfer.lab.plan.errors import PlanError

_FILE = "config.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TIMEOUT_S = 10.0
_MOST_BYTES = 1 << 24
_OR_DOWNLOAD = f"Or download its {_FILE}, and pass that as --model."


def read_config(model: str) -> dict[str, Any]:
    path = Path(os.path.expanduser(model))
    if os.path.exists(path):
        path = path / _FILE if path.is_dir() else path
        return _parse(_read(path), str(path))
    if not _HUB_NAME.fullmatch(model) or model.endswith(".json"):
        raise PlanError(f"There is no file or folder {model!r}, and it is not a name such as Qwen/Qwen3-32B.")
    return _parse(_cached(model) or _fetch(model), f"The {_FILE} of {model}")


def name_to_serve(model: str) -> str:
    """A config by itself cannot be served, so it leaves a place to fill."""
    path = os.path.expanduser(model)
    return "MODEL" if os.path.isfile(path) else path


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MOST_BYTES)
    except OSError as error:
        raise PlanError(f"Cannot read {path}: {error.strerror}. Pass a folder with a {_FILE}, or that file.") from None


def _parse(data: bytes, source: str) -> dict[str, Any]:
    try:
        config = json.loads(data)
    except UnicodeDecodeError:
        raise PlanError(f"{source} is not UTF-8 text. Pass the model's {_FILE}, saved as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{source} is not valid JSON: {error}. Pass the model's whole {_FILE}.") from None
    if not isinstance(config, dict):
        raise PlanError(f"{source} is not a JSON object, as a model's config is.")
    return config


def _home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("HF_HOME") or cache / "huggingface").expanduser()


def _cached(name: str) -> bytes | None:
    folder = Path(os.environ.get("HF_HUB_CACHE") or _home() / "hub") / f"models--{name.replace('/', '--')}"
    try:
        return (folder / "snapshots" / (folder / "refs" / "main").read_text().strip() / _FILE).read_bytes()
    except OSError:
        return None


def _token() -> str:
    saved = _home() / "token"
    token = (os.environ.get("HF_TOKEN") or (saved.read_text() if os.access(saved, os.R_OK) else "")).strip()
    if not (token.isascii() and token.isprintable()):
        raise PlanError(f"The token in HF_TOKEN or {saved} is not printable ASCII.")
    return token


def _fetch(name: str) -> bytes:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes"):
        raise PlanError(f"{name} is neither a folder nor in the local cache, and HF_HUB_OFFLINE is set.")
    endpoint, token = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/"), _token()
    headers = {"authorization": f"Bearer {token}"} if token else {}
    try:
        url = f"{endpoint}/{name}/resolve/main/{_FILE}"
        reply = httpx.get(url, headers=headers, timeout=_TIMEOUT_S, follow_redirects=True)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise PlanError(f"Cannot ask the hub for {name}: {error}. Check HF_ENDPOINT. {_OR_DOWNLOAD}") from None
    if not reply.is_success:
        raise PlanError(
            f"{name} is not a folder, and the hub answers {reply.status_code} for it. "
            f"Check the name, and set HF_TOKEN if the model is gated or private. {_OR_DOWNLOAD}"
        )
    return reply.content

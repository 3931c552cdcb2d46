"""Finds the small files that describe a checkpoint: in a folder, in the cache of Hugging Face, or on its hub."""

import contextlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from aginfer.lab.plan.errors import PlanError

_CONFIG = "config.json"
_QUANTIZATION = "hf_quant_config.json"
_INDEX = "model.safetensors.index.json"
_ONLY_WEIGHTS = "model.safetensors"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TIMEOUT_S = 10.0
_MOST_BYTES = 1 << 26
_OR_DOWNLOAD = f"Or download its {_CONFIG}, and its {_QUANTIZATION} if it has one, and pass their folder as --model."


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    quantization: dict[str, Any] = field(default_factory=dict)
    """What NVIDIA's ModelOpt writes beside the config."""
    stated_bytes: int | None = None
    """Of its weights."""


def read_checkpoint(model: str) -> Checkpoint:
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return _from_folder(path)
    if os.path.exists(path):
        # Under another name it is a copy, and the files beside it may be those of another model.
        return _from_folder(path.parent) if path.name == _CONFIG else Checkpoint(_read(path))
    if not _HUB_NAME.fullmatch(model) or model.endswith(".json"):
        raise PlanError(f"There is no file or folder {model!r}, and it is not a name such as Qwen/Qwen3-32B.")
    cached = _cached_folder(model)
    is_offline = os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes")
    # A cache that has only the config does not show how the weights are quantized.
    if cached and (is_offline or any(cached.glob("*.safetensors"))):
        return _from_folder(cached)
    if is_offline:
        raise PlanError(f"{model} is neither a folder nor in the local cache, and HF_HUB_OFFLINE is set.")
    return _checkpoint(*(_fetch(model, name) for name in (_CONFIG, _QUANTIZATION, _INDEX)))


def name_to_serve(model: str) -> str:
    """A config by itself cannot be served, so it leaves a place to fill."""
    path = os.path.expanduser(model)
    return "MODEL" if os.path.isfile(path) else path


def _from_folder(folder: Path) -> Checkpoint:
    others = (_read(folder / name) if os.path.exists(folder / name) else {} for name in (_QUANTIZATION, _INDEX))
    weights = folder / _ONLY_WEIGHTS
    return _checkpoint(_read(folder / _CONFIG), *others, size=weights.stat().st_size if weights.is_file() else None)


def _checkpoint(*files: dict[str, Any], size: int | None = None) -> Checkpoint:
    config, quantization, index = files
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        size = int(float(index["metadata"]["total_size"]))
    nested = quantization.get("quantization")
    return Checkpoint(config, nested if isinstance(nested, dict) else quantization, size)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return _parse(file.read(_MOST_BYTES), str(path))
    except OSError as error:
        raise PlanError(
            f"Cannot read {path}: {error.strerror}. Pass a folder with a {_CONFIG}, or that file."
        ) from None


def _parse(data: bytes, source: str) -> dict[str, Any]:
    try:
        config = json.loads(data)
    except UnicodeDecodeError:
        raise PlanError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{source} is not valid JSON: {error}. Pass the model's file, whole.") from None
    if not isinstance(config, dict):
        raise PlanError(f"{source} is not a JSON object, as a model's config is.")
    return config


def _home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("HF_HOME") or cache / "huggingface").expanduser()


def _cached_folder(name: str) -> Path | None:
    folder = Path(os.environ.get("HF_HUB_CACHE") or _home() / "hub") / f"models--{name.replace('/', '--')}"
    try:
        snapshot = folder / "snapshots" / (folder / "refs" / "main").read_text().strip()
    except OSError:
        return None
    return snapshot if os.path.exists(snapshot / _CONFIG) else None


def _token() -> str:
    saved = _home() / "token"
    token = (os.environ.get("HF_TOKEN") or (saved.read_text() if os.access(saved, os.R_OK) else "")).strip()
    if not (token.isascii() and token.isprintable()):
        raise PlanError(f"The token in HF_TOKEN or {saved} is not printable ASCII.")
    return token


def _fetch(model: str, name: str) -> dict[str, Any]:
    """Empty for a file other than the config that the model does not have."""
    endpoint, token = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/"), _token()
    headers = {"authorization": f"Bearer {token}"} if token else {}
    try:
        url = f"{endpoint}/{model}/resolve/main/{name}"
        reply = httpx.get(url, headers=headers, timeout=_TIMEOUT_S, follow_redirects=True)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise PlanError(f"Cannot ask the hub for {model}: {error}. Check HF_ENDPOINT. {_OR_DOWNLOAD}") from None
    if reply.status_code == httpx.codes.NOT_FOUND and name != _CONFIG:
        return {}
    if not reply.is_success:
        raise PlanError(
            f"{model} is not a folder, and the hub answers {reply.status_code} for its {name}. "
            f"Check the name, and set HF_TOKEN if the model is gated or private. {_OR_DOWNLOAD}"
        )
    return _parse(reply.content, f"The {name} of {model}")

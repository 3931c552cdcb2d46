"""Whether there is a GPU to use, and if not, why."""

import os
import shutil
import subprocess

FIX = "mend the NVIDIA driver, give a container its GPU (docker run --gpus all), or pass --device cpu"
_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd")
_TIME_LIMIT_S = 60


class NoAnswer(Exception):
    pass


def nvidia_smi(*flags: str) -> str:
    try:
        done = subprocess.run(["nvidia-smi", *flags], capture_output=True, errors="replace", timeout=_TIME_LIMIT_S)
    except FileNotFoundError:
        raise NoAnswer("nvidia-smi is not installed") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoAnswer(f"nvidia-smi fails: {error}") from None
    # One dead card among good ones sets its status too.
    if done.returncode and not done.stdout.startswith("GPU "):
        raise NoAnswer(
            f"nvidia-smi fails with status {done.returncode}: {' '.join((done.stdout + done.stderr).split())}"
        )
    return done.stdout


def why_none_is_listed() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    try:
        return None if nvidia_smi("-L").startswith("GPU") else "nvidia-smi lists no GPU"
    except NoAnswer as error:
        return str(error)


def fault() -> str | None:
    """Why `--device gpu` cannot work. A host may have a GPU and no nvidia-smi, and then SGLang is left to judge."""
    if not shutil.which("nvidia-smi") and any(map(os.path.exists, _DEVICE_FILES)):
        return None
    return why_none_is_listed()

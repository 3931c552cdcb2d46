"""The processes that a benchmark starts: their logs, waiting for them, and ending them."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click
import httpx

ANSWER_LIMIT_S = 60.0
STOP_LIMIT_S = 15.0
POLL_EVERY_S = 0.2


class Failed(Exception):
    """An arm cannot be measured. The others go on."""


def say(text: str) -> None:
    click.echo(f"{time.strftime('%H:%M:%S')} {text}")


def ask(method: str, url: str, **options: Any) -> httpx.Response:
    return httpx.request(method, url, trust_env=False, timeout=ANSWER_LIMIT_S, **options).raise_for_status()


def answers(method: str, url: str) -> bool:
    with contextlib.suppress(httpx.HTTPError):
        return ask(method, url).is_success
    return False


class Child:
    """A process with a group and a log of its own."""

    def __init__(self, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None) -> None:
        self.log = log
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
            )

    def check(self) -> None:
        if self.process.poll() is not None:
            self.fail(f"ended with status {self.process.returncode}")

    def fail(self, cause: str) -> NoReturn:
        last_lines = self.log.read_text(errors="replace").splitlines()[-30:]
        raise Failed("\n    ".join([f"{self.log.stem} {cause}. The end of {self.log}:", *last_lines]))

    def stop(self, number: int = signal.SIGTERM) -> None:
        self.process.send_signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_LIMIT_S)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def wait_for(method: str, url: str, limit_s: float, child: Child | None) -> None:
    deadline_s = time.monotonic() + limit_s
    while not answers(method, url):
        if child:
            child.check()
        if time.monotonic() > deadline_s:
            cause = f"did not answer {url} in {limit_s:g} s"
            if child:
                child.fail(cause)
            raise Failed(f"the engine {cause}")
        time.sleep(POLL_EVERY_S)

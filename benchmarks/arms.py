"""A whole run of the standard benchmark: what `scripts/rerun-benchmarks` runs. docs/bench.md describes it."""

import asyncio
import contextlib
import os
import platform
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import click
import httpx
import msgspec

from aginfer.cli.launch.gpu import NoAnswer, nvidia_smi
from aginfer.lab.bench.client import ServerError, connect
from aginfer.lab.bench.command import bench
from aginfer.lab.bench.probe import probe_idle_costs
from aginfer.lab.bench.prompts import words
from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.result import Result

STANDARD_ENGINE = (
    "--max-total-tokens 250000 --enable-hierarchical-cache --hicache-ratio 2 --hicache-write-policy write_back"
    " --enable-cache-report"
)
DISK_TIER = "--hicache-storage-backend file --hicache-storage-prefetch-policy wait_complete"
STEADY_WINDOW = "--warmup-s 250 --window-s 200"
START_LIMIT_S = 900.0
ANSWER_LIMIT_S = 60.0
STOP_LIMIT_S = 15.0
PROBE_S = 10.0
SAMPLE_EVERY_S = 5.0
POLL_EVERY_S = 0.2
WARM_UP_PROMPTS = 16
"""So many fill HBM."""


@dataclass(frozen=True)
class EngineKind:
    queue_order: str = "fcfs"
    is_patched: bool = False
    codec: str | None = None


@dataclass(frozen=True)
class Arm:
    engine: str
    level: str | None = None
    """What its daemon must report. A peer has no daemon."""
    daemon_flags: str = ""


ENGINES = {
    "aginfer": EngineKind(is_patched=True),
    "write-back": EngineKind(),
    "hrrn": EngineKind("hrrn"),
    "tuned-stock": EngineKind("shortest-prefill-first"),
    **{codec: EngineKind(is_patched=True, codec=codec) for codec in ("q8", "q6", "q4")},
}
ARMS = {
    **{name: Arm(name, "managed" if kind.is_patched else None) for name, kind in ENGINES.items()},
    "observe": Arm("aginfer", "managed", "--mode observe"),
    "gated": Arm("write-back", "gated", "--engine-kind stock"),
}


@dataclass(frozen=True)
class Run:
    arm: str
    seed: int


@dataclass(frozen=True, kw_only=True)
class Options:
    trace: Path | None
    engine_flags: str
    daemon_flags: str
    bench_flags: str
    job_s: float | None
    steady: bool
    together: int
    keep_engines: bool
    disk_dir: Path | None
    plugin: bool
    idle_costs: Path | None
    results: Path
    first_port: int

    @property
    def scenes(self) -> dict[str, list[str]]:
        """Each arm's measurements: what they add to a result's name, and their flags for `aginfer bench`."""
        scenes = {"-job": f"--job-s {self.job_s}"} if self.job_s else {}
        scenes |= {"-steady": STEADY_WINDOW} if self.steady else {}
        return {name: shlex.split(f"{flags} {self.bench_flags}") for name, flags in (scenes or {"": ""}).items()}

    @property
    def logs(self) -> Path:
        return self.results / "logs"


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


class Engine:
    """One that already answers on its port is used as it is, and left running."""

    def __init__(self, name: str, options: Options) -> None:
        self.name = name
        self.child: Child | None = None
        self._options = options
        self._kind = ENGINES[name]
        self._port = options.first_port + 2 * list(ENGINES).index(name)
        self.daemon_port = self._port + 1
        self.url, self.daemon_url = (f"http://127.0.0.1:{port}" for port in (self._port, self.daemon_port))

    def command(self) -> tuple[list[str], dict[str, str]]:
        options, kind = self._options, self._kind
        flags = f"--port {self._port} --schedule-policy {kind.queue_order} {STANDARD_ENGINE}"
        # The plugin needs this tree core, and a peer must differ by the plugin alone.
        env = os.environ | {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}
        env.pop("AGINFER_NOTIFY_URL", None)
        if kind.is_patched or options.plugin:
            env["AGINFER_NOTIFY_URL"] = self.daemon_url
        if kind.codec:
            env["AGINFER_KV_CODEC"] = kind.codec
        if options.disk_dir:
            flags += f" {DISK_TIER}"
            env["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = str(options.disk_dir / self.name)
            env["SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE"] = "57344M"
            env["SGLANG_HICACHE_FILE_BACKEND_EVICTION_RATIO"] = "0.99"
        return [sys.executable, "-m", "sglang.launch_server", *shlex.split(f"{flags} {options.engine_flags}")], env

    def start(self) -> None:
        if not answers("GET", f"{self.url}/ready"):
            command, env = self.command()
            self.child = Child(command, self._options.logs / f"engine-{self.name}.log", env)
            say(f"engine {self.name}: started as process {self.child.process.pid}")

    def prepare(self) -> int:
        """Waits until it is fit to be measured, and returns the size of a long prompt."""
        wait_for("GET", f"{self.url}/ready", START_LIMIT_S, self.child)
        info = ask("GET", f"{self.url}/server_info").json()
        hbm_tokens, asked_tokens = info["max_total_num_tokens"], info["max_total_tokens"]
        if info["schedule_policy"] != self._kind.queue_order:
            raise Failed(f"its queue order is {info['schedule_policy']}, and not {self._kind.queue_order}")
        # Engines that share a card take what is left of it, and say nothing.
        if asked_tokens is None or hbm_tokens <= asked_tokens - info["page_size"]:
            raise Failed(f"it has room for {hbm_tokens} tokens, and not the {asked_tokens} of --max-total-tokens")
        long_tokens = min(hbm_tokens // 4, info["max_req_input_len"] // 2)
        if self.child:
            asyncio.run(self._warm_up(min(hbm_tokens // WARM_UP_PROMPTS, long_tokens), hbm_tokens))
        say(f"engine {self.name}: ready, with {hbm_tokens:,} tokens of HBM")
        return long_tokens

    async def _warm_up(self, prompt_tokens: int, hbm_tokens: int) -> None:
        """Pushes a prompt out to DRAM and brings it back, so that no arm pays for compiling the kernels that copy."""
        async with connect(self.url, None, None) as client:
            for seed in (*range(hbm_tokens * 9 // 8 // prompt_tokens), 0):
                record = TurnRecord(program="", prompt_tokens=prompt_tokens, output_tokens=4, sent_s=0.0)
                await client.send(words(f"warm-up/{seed}", prompt_tokens), None, record, time.monotonic)
                if record.error:
                    raise Failed(f"its warm-up failed: {record.error}")
        if (record.cached_tokens or 0) < prompt_tokens // 2:
            raise Failed("its host tier did not give back a prompt that had left HBM")

    def empty(self) -> None:
        wait_for("POST", f"{self.url}/flush_cache", ANSWER_LIMIT_S, self.child)
        self.empty_disk()

    def empty_disk(self) -> None:
        if self._options.disk_dir and not answers("POST", f"{self.url}/hicache/storage-backend/clear"):
            say(f"engine {self.name}: could not delete its pages in {self._options.disk_dir}")

    def release(self) -> None:
        if self.child and self._options.keep_engines and self.child.process.poll() is None:
            say(f"engine {self.name}: left running as process {self.child.process.pid}")
        elif self.child:
            self.child.stop()


def batches(runs: Sequence[Run], together: int) -> Iterator[list[Run]]:
    """Cuts the runs, in their order, into batches that need no more than so many engines."""
    batch: list[Run] = []
    for run in runs:
        if len({ARMS[each.arm].engine for each in (*batch, run)}) > together:
            yield batch
            batch = []
        batch.append(run)
    yield batch


@contextlib.contextmanager
def noting_failure(what: str, failed: list[str]) -> Iterator[None]:
    try:
        yield
    except (Failed, ServerError, httpx.HTTPError) as error:
        say(f"FAILED {what}: {error}")
        failed.append(what)


def measure_all(runs: Sequence[Run], options: Options) -> list[str]:
    """Returns the names of what failed."""
    failed: list[str] = []
    idle_costs = options.idle_costs
    for batch in batches(runs, options.together):
        engines = {ARMS[run.arm].engine: Engine(ARMS[run.arm].engine, options) for run in batch}
        with contextlib.ExitStack() as stack:
            for engine in engines.values():
                stack.callback(engine.release)
                engine.start()
            # All are ready before any is measured, so that no arm shares the card with another's start.
            long_tokens = {}
            for engine in engines.values():
                with noting_failure(f"engine {engine.name}", failed):
                    long_tokens[engine] = engine.prepare()
            for run in batch:
                engine = engines[ARMS[run.arm].engine]
                for scene, flags in options.scenes.items():
                    name = f"{run.arm}{scene}-seed{run.seed}"
                    with noting_failure(name, failed):
                        if engine not in long_tokens:
                            raise Failed("its engine is not fit to be measured")
                        idle_costs = idle_costs or asyncio.run(probe(engine, long_tokens[engine], options.logs))
                        measure(name, run, engine, [*flags, "--idle-costs", str(idle_costs)], options)
    return failed


async def probe(engine: Engine, peak_tokens: int, folder: Path) -> Path:
    """One fit serves every arm. It is taken with no daemon in front, which would learn from it."""
    engine.empty()
    async with connect(engine.url, None, None) as client:
        costs = await probe_idle_costs(client, "probe", peak_tokens, PROBE_S)
    (path := folder / "idle-costs.json").write_bytes(msgspec.json.encode({"idle_costs": costs}))
    return path


def measure(name: str, run: Run, engine: Engine, flags: list[str], options: Options) -> None:
    arm, out, logs = ARMS[run.arm], options.results / f"{name}.json", options.logs
    label = run.arm + "-on-plugin" * (options.plugin and not ENGINES[arm.engine].is_patched)
    engine.empty()
    with contextlib.ExitStack() as stack:
        stack.callback(engine.empty_disk)
        servers = [engine.child] if engine.child else []
        if arm.level:
            servers.append(stack.enter_context(daemon(arm, engine, logs / f"{name}.daemon.log", options)))
        command = [sys.executable, "-m", "aginfer", "bench", "--url", engine.daemon_url if arm.level else engine.url]
        command += ["--trace", str(options.trace), "--seed", str(run.seed), "--label", label, "--hardware", hardware()]
        command += ["--out", str(out), "--turns-out", str(logs / f"{name}.turns.jsonl"), *flags]
        client = Child(command, logs / f"{name}.bench.log")
        # On this signal it writes the turns that it has.
        stack.callback(client.stop, signal.SIGINT)
        say(f"{name}: measuring")
        while client.process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                client.process.wait(SAMPLE_EVERY_S)
            for server in servers:
                server.check()
            if arm.level:
                keep_metrics(engine.daemon_url, logs / f"{name}.metrics.txt")
        if client.process.returncode:
            client.check()
        say(f"{name}: {headline(out)}")


@contextlib.contextmanager
def daemon(arm: Arm, engine: Engine, log: Path, options: Options) -> Iterator[Child]:
    if answers("GET", f"{engine.daemon_url}/health"):
        raise Failed(f"another daemon is already at {engine.daemon_url}")
    flags = f"--engine-url {engine.url} --port {engine.daemon_port} --drain-s 1 {arm.daemon_flags}"
    child = Child([sys.executable, "-m", "aginfer", "daemon", *shlex.split(f"{flags} {options.daemon_flags}")], log)
    try:
        wait_for("GET", f"{engine.daemon_url}/ready", ANSWER_LIMIT_S, child)
        if (health := ask("GET", f"{engine.daemon_url}/health").json())["level"] != arm.level:
            raise Failed(f"the level is {health['level']}, and not {arm.level}: {health['level_reason']}")
        yield child
    finally:
        child.stop()


def keep_metrics(url: str, path: Path) -> None:
    """Appends a sample. One that is lost spoils no measurement."""
    with contextlib.suppress(httpx.HTTPError), path.open("a") as file:
        series = (line for line in ask("GET", f"{url}/metrics").text.splitlines() if not line.startswith("#"))
        print(f"# {time.strftime('%H:%M:%S')} {ask('GET', f'{url}/health').text}", *series, sep="\n", file=file)


def hardware() -> str:
    with contextlib.suppress(NoAnswer):
        return ", ".join(nvidia_smi("--query-gpu=name", "--format=csv,noheader").splitlines())
    return platform.machine()


def headline(path: Path) -> str:
    summary = msgspec.json.decode(path.read_bytes(), type=Result).summary
    figures = {
        "job done in {:.1f} s": summary.job_done_s,
        "the mean slot in {:.1f} s": summary.job_mean_done_s,
        "{} turns": summary.turns,
        "{:.0f} output tokens a second": summary.output_tokens_per_s,
        "wait p90 {:.1f} s": summary.wait_p90_s,
        "longest wait {:.1f} s": summary.wait_max_s,
    }
    return ", ".join(text.format(value) for text, value in figures.items() if value is not None)


def parse_run(text: str) -> Run:
    arm, _, seed = text.partition(":")
    if arm not in ARMS:
        raise ValueError(f"there is no arm named {arm!r}, only {', '.join(ARMS)}")
    return Run(arm, int(seed or 0))


def setting(flag: str, about: str, **extra: Any) -> Any:
    variable = flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, help=about, envvar=variable, show_envvar=True, **extra)


_FOLDER = click.Path(file_okay=False, path_type=Path)
_INPUT = click.Path(exists=True, path_type=Path)


@click.command(context_settings={"show_default": True}, epilog=f"The arms are {', '.join(ARMS)}.")
@click.argument("runs", nargs=-1, type=parse_run, metavar="[ARM[:SEED] ...]")
@setting("--trace", "The WEKA traces, as a file or a folder.", type=_INPUT)
@setting("--engine-flags", "SGLang's model and kernel flags, the same for every arm.", required=True)
@click.option("--job-s", type=click.FloatRange(0, min_open=True), help="Measure a fixed job of this length.")
@click.option("--steady", is_flag=True, help="Measure a window of 200 s that starts after 250 s.")
@setting("--bench-flags", "Further flags for `aginfer bench`, such as --programs.", default="")
@setting("--daemon-flags", "Further flags for `aginfer daemon`.", default="")
@click.option("--together", type=click.IntRange(1), default=1, help="How many engines may be up at once.")
@click.option("--keep-engines", is_flag=True, help="Leave the engines running, for a later run to use.")
@click.option("--engine", "lone", type=click.Choice(ARMS), help="Only run this arm's engine, for a later run to use.")
@setting("--disk-dir", "A folder for a disk tier of 1,000,000 tokens, which every arm then has.", type=_FOLDER)
@setting("--plugin", "Run the peers on the plugin with no daemon, which lets them survive a disk.", is_flag=True)
@setting("--idle-costs", "A result from this card. Without one, the first engine is probed for all.", type=_INPUT)
@setting("--results", "Where results go.", type=_FOLDER, default=Path(__file__).resolve().parents[1] / "results/gpu")
@click.option("--first-port", type=click.IntRange(1, 65000), default=31000, help="Servers listen from here up.")
def main(runs: tuple[Run, ...], lone: str | None, **values: Any) -> None:
    """Measure arms of the standard benchmark in the order given, by default aginfer and tuned-stock.

    An arm that fails does not stop the others, and makes the exit status 1.
    """
    options = Options(**values)
    if lone:
        command, env = Engine(ARMS[lone].engine, options).command()
        os.execve(command[0], command, env)
    runs = runs or (Run("aginfer", 0), Run("tuned-stock", 0))
    if options.trace is None:
        raise click.UsageError("Name the traces with --trace or TRACE.")
    if options.keep_engines and len(list(batches(runs, options.together))) > 1:
        raise click.UsageError("With --keep-engines, --together must allow for all the engines of these arms.")
    # A mistyped flag is refused now, and not after the engines have started.
    for flags in options.scenes.values():
        bench.make_context("aginfer bench", ["--url", "http://127.0.0.1", *flags])
    options.logs.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    if failed := measure_all(runs, options):
        raise click.ClickException(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(prog_name="rerun-benchmarks")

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
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
import httpx
import msgspec
from arms import ARMS, ENGINES, Arm, engine_command
from children import ANSWER_LIMIT_S, Child, Failed, answers, ask, say, wait_for

from aginfer.cli.launch.gpu import NoAnswer, nvidia_smi
from aginfer.lab.bench.client import ServerError, connect
from aginfer.lab.bench.command import bench
from aginfer.lab.bench.options import workload_options
from aginfer.lab.bench.probe import probe_idle_costs
from aginfer.lab.bench.prompts import words
from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.result import Result
from aginfer.option_types import FiniteRange

STEADY_WINDOW = "--warmup-s 250 --window-s 200"
START_LIMIT_S = 900.0
PROBE_S = 10.0
SAMPLE_EVERY_S = 5.0
WARM_UP_PROMPTS = 16
"""So many fill HBM."""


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
    disk_gb: float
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
        if options.plugin and not kind.is_patched:
            kind = replace(kind, is_patched=True, codec="none")
        return engine_command(
            kind,
            port=self._port,
            daemon_url=self.daemon_url,
            disk_dir=options.disk_dir and options.disk_dir / self.name,
            disk_gb=options.disk_gb,
            flags=shlex.split(options.engine_flags),
        )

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
        if self._kind.disk and not answers("POST", f"{self.url}/hicache/storage-backend/clear"):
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
        say(f"engine {engine.name}: {health['level_reason']}")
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


def check_bench(flags: list[str]) -> None:
    """A mistyped flag, or a trace that the flags do not suit, is refused before any engine has started."""
    bench.make_context("aginfer bench", ["--url", "http://127.0.0.1", *flags])
    lenient = click.command(context_settings={"ignore_unknown_options": True, "allow_extra_args": True})
    try:
        lenient(workload_options()(lambda workload: None)).main(flags, standalone_mode=False)
    except click.ClickException as error:
        raise click.UsageError(error.format_message()) from None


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
@setting("--disk-dir", "Where the arms that have a disk keep their pages.", type=_FOLDER)
@setting("--disk-gb", "The size of each of their disks.", type=FiniteRange(0, min_open=True), default=55.0)
@setting("--plugin", "Run the peers on the plugin with no daemon, which lets them survive a disk.", is_flag=True)
@setting("--idle-costs", "A result from this card. Without one, the first engine is probed for all.", type=_INPUT)
@setting("--results", "Where results go.", type=_FOLDER, default=Path(__file__).resolve().parents[1] / "results/gpu")
@click.option("--first-port", type=click.IntRange(1, 65000), default=31000, help="Servers listen from here up.")
def main(runs: tuple[Run, ...], lone: str | None, **values: Any) -> None:
    """Measure arms of the standard benchmark in the order given, by default aginfer and tuned-stock.

    An arm that fails does not stop the others, and makes the exit status 1.
    """
    options = Options(**values)
    named = [lone] if lone else [run.arm for run in runs]
    if not options.disk_dir and any(ENGINES[ARMS[arm].engine].disk for arm in named):
        raise click.UsageError("An arm has a disk. Name its folder with --disk-dir or DISK_DIR.")
    if lone:
        command, env = Engine(ARMS[lone].engine, options).command()
        os.execve(command[0], command, env)
    runs = runs or (Run("aginfer", 0), Run("tuned-stock", 0))
    if options.trace is None:
        raise click.UsageError("Name the traces with --trace or TRACE.")
    if options.keep_engines and len(list(batches(runs, options.together))) > 1:
        raise click.UsageError("With --keep-engines, --together must allow for all the engines of these arms.")
    for flags in options.scenes.values():
        check_bench(["--trace", str(options.trace), *flags])
    options.logs.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    if failed := measure_all(runs, options):
        raise click.ClickException(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(prog_name="rerun-benchmarks")

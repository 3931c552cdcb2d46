"""The progress bar and the tables. Text from users and servers goes in `Text`, so that rich reads no markup in it."""

import asyncio

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from aginfer.lab.bench.replay import Replay
from aginfer.lab.bench.result import Result, Summary

REFRESH_S = 0.5
LOG_EVERY_S = 20.0
CAUSES_SHOWN = 5


async def show_progress(console: Console, replay: Replay) -> None:
    """A bar on a terminal, and a line now and then in a log. It runs until cancelled."""
    while not console.is_terminal:
        await asyncio.sleep(LOG_EVERY_S)
        console.print(_progress(replay)[1], highlight=False, soft_wrap=True)
    with Progress(
        BarColumn(), TextColumn("{task.description}"), console=console, auto_refresh=False, transient=True
    ) as progress:
        bar = progress.add_task("", total=1.0)
        while True:
            share, text = _progress(replay)
            progress.update(bar, completed=share, description=text, refresh=True)
            await asyncio.sleep(REFRESH_S)


def _progress(replay: Replay) -> tuple[float, str]:
    now_s, window = replay.now_s(), replay.window
    waiting = sum(record.first_token_s is None and record.done_s is None for record in replay.records)
    ended = sum(record.done_s is not None for record in replay.records)
    failed = sum(record.error is not None for record in replay.records)
    rest = f"{waiting} waiting, {failed} failed"
    if replay.job_turns:
        return ended / replay.job_turns, f"Job: {now_s:.0f} s, {ended - failed}/{replay.job_turns} turns, {rest}"
    phase = "Warming up" if now_s < window.start_s else "Measuring"
    return now_s / window.end_s, f"{phase}: {now_s:.0f}/{window.end_s:.0f} s, {ended - failed} turns, {rest}"


def print_result(console: Console, result: Result) -> None:
    load = "open loop" if result.workload.loop == "open" else f"{result.settings.programs} programs"
    parts = result.label, f"Workload: {result.workload.source}, {load}", f"Model: {result.model}", result.hardware
    console.print(Text("\n".join(part for part in parts if part), "bold"))
    summary = result.summary
    console.print(summary_table(summary))
    if summary.slowdown:
        console.print(slowdown_table(summary))
    print_breakdowns(console, summary)
    if result.settings.job_s is not None and summary.job_done_s is None:
        console.print("The job was not done, since some of its turns failed.")
    elif not summary.turns:
        console.print("No turn finished in the window. Lower the load, or raise --window-s.")
    elif summary.hit_rate is None:
        console.print("The server reported no cached tokens. SGLang does with --enable-cache-report.")
    for cause, count in list(summary.failures.items())[:CAUSES_SHOWN]:
        console.print(Text(f"{count} failed: {cause}", "red"))
    if len(summary.failures) > CAUSES_SHOWN:
        console.print(f"The JSON result lists all {len(summary.failures)} causes.")


def summary_table(summary: Summary) -> Table:
    table = Table(f"In {summary.window_s:.4g} s", "Value", box=box.SIMPLE)
    table.columns[1].justify = "right"
    if summary.job_done_s is not None:
        table.add_row("Job done", _seconds(summary.job_done_s))
        table.add_row("Mean slot done", _seconds(summary.job_mean_done_s))
    per_token_s = summary.time_per_output_token_p90_s
    for row in (
        ("Output tokens a second", f"{summary.output_tokens_per_s:,.1f}"),
        ("New prompt tokens a second", f"{summary.new_prompt_tokens_per_s or 0:,.0f}"),
        ("Turns a minute", f"{summary.turns_per_min:,.1f}"),
        ("Pace, mean", _ratio(summary.pace_mean)),
        ("Pace, p10", _ratio(summary.pace_p10)),
        ("Hit rate", "-" if summary.hit_rate is None else f"{summary.hit_rate:.1%}"),
        ("Wait p50", _seconds(summary.wait_p50_s)),
        ("Wait p90", _seconds(summary.wait_p90_s)),
        ("Longest wait", _seconds(summary.wait_max_s)),
        ("Waits over 60 s", str(summary.waits_over_60_s)),
        ("Still waiting at the end", str(summary.still_waiting)),
        ("Time for each output token, p90", "-" if per_token_s is None else f"{per_token_s * 1000:,.1f} ms"),
        ("Longest turn", _seconds(summary.turn_max_s)),
        ("Longest stall", _seconds(summary.stall_max_s)),
        ("Failed requests", str(summary.failed_requests)),
    ):
        table.add_row(*row)
    return table


def slowdown_table(summary: Summary) -> Table:
    table = Table("Slowdown", box=box.SIMPLE)
    for heading in ("Context, tokens", "Programs", "p50", "p95", "Worst"):
        table.add_column(heading, justify="right")
    names = "Smallest quarter", "Second", "Third", "Largest quarter", "All"
    for name, group in zip(names, [*summary.slowdown_by_quartile, summary.slowdown], strict=True):
        if group:
            context = f"{group.min_context_tokens:,} to {group.max_context_tokens:,}"
            ratios = (f"{ratio:,.1f}x" for ratio in (group.p50, group.p95, group.worst))
            table.add_row(name, context, str(group.programs), *ratios)
    return table


def print_breakdowns(console: Console, summary: Summary, title: str = "") -> None:
    if summary.groups:
        table = Table(title or "Group", box=box.SIMPLE, pad_edge=False)
        for heading in ("Tokens\na sec", "GPU\nshare", "Pace\np10", "Wait\np50", "Wait\np90", "Longest\nwait"):
            table.add_column(heading, justify="right")
        for group in summary.groups:
            own = group.summary
            ratios, waits = (group.gpu_share, own.pace_p10), (own.wait_p50_s, own.wait_p90_s, own.wait_max_s)
            rate = f"{own.output_tokens_per_s:,.0f}"
            table.add_row(Text(group.group), rate, *map(_ratio, ratios), *map(_seconds, waits))
        console.print(table)
    if rates := summary.output_tokens_per_s_by_interval:
        console.print(Text(f"{title} Tokens a second by interval: {' '.join(f'{r:.0f}' for r in rates)}".strip()))


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _seconds(value_s: float | None) -> str:
    return "-" if value_s is None else f"{value_s:,.2f} s"

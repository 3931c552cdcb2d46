"""The live page, in Chromium."""

import asyncio
import contextlib
import re
from collections import Counter
from functools import partial

import httpx
import pytest
from aiohttp import web

from harness.apis import ROUTES, request_body
from harness.browser import browser
from harness.clients import greedy, tokens
from harness.daemons import run_daemon, stack
from harness.engines import shared_engine
from harness.fake_engine import CHAT, FakeEngine, fake_engine
from harness.faults import unwritable
from harness.guarded import guarded_daemon, guarded_engine
from harness.holding import busy_stack, hold
from harness.processes import AGINFER, TOKEN, Process, free_port, scratch
from harness.round_trip import TO_DISK
from harness.stages import main, only_when_slow, until

TIMED_PREFILL = {"steps": 10, "tokens": 10_000, "attended": 0, "seconds": 1.0}
SHOW_ESTIMATES = """
    return import(new URL("page/estimates.js", location)).then(({ showEstimates }) => {
        showEstimates(arguments[0]);
        return document.getElementById("estimates").innerText;
    });
"""
LOSE_SEARCHES = """
    const { fetch } = window;
    window.fetch = (url, options) => (url.includes("turns?") ? Promise.reject() : fetch(url, options));
"""


async def chat(daemon, name, text="Hello", **options):
    return await daemon.post(ROUTES[0], json=request_body(ROUTES[0], text) | {"program_id": name}, **options)


def rank_of(engine):
    return engine.state["ranks"][0]


def own(engine, name, size_tokens, tier):
    unit = {"hash": name, "parent": None, "tokens": size_tokens, "tiers": [tier], "programs": [name], "locked": False}
    rank_of(engine)["units"].append(unit)
    rank_of(engine)["tiers"][tier]["used_tokens"] += size_tokens


def add_disk(engine):
    rank_of(engine)["tiers"]["disk"] = {
        "capacity_tokens": 10**5,
        "used_tokens": 0,
        "locked_tokens": 0,
        "unowned_tokens": 0,
    }


def stall_turns(engine):
    """They stay in the engine until the event that is returned is set."""
    finish, answer = asyncio.Event(), engine.generate

    async def answer_when_told(request):
        await finish.wait()
        return await answer(request)

    engine.generate = answer_when_told
    return finish


@contextlib.asynccontextmanager
async def watching(daemon):
    with browser() as page:
        await page.open(f"{daemon.base_url}/#token={TOKEN}")
        yield page


def classes_file(*tables):
    (path := scratch() / "classes.toml").write_text("".join(f"[[class]]\n{table}\n" for table in tables))
    return path


@contextlib.asynccontextmanager
async def agents_at_work(daemon, count, size_tokens, class_name="default"):
    """Each streams turn after turn, and retries one that fails. They hang up at the end. Yields their statuses."""
    statuses = Counter()

    async def work(name, prompt):
        body = {"input_ids": prompt, "sampling_params": greedy(8), "stream": True, "program_id": name}
        while True:
            status = None
            with contextlib.suppress(httpx.TransportError):
                status = (
                    await daemon.post("/generate", json=body, headers={"x-aginfer-class": class_name})
                ).status_code
            statuses[status] += 1
            await asyncio.sleep(0 if status == 200 else 0.25)

    tasks = [asyncio.create_task(work(f"{class_name}-{number}", tokens(size_tokens))) for number in range(count)]
    try:
        yield statuses
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def stage_says_what_is_wrong():
    engine = FakeEngine()
    async with run_daemon(engine.url, healthy=False) as daemon, watching(daemon) as page:
        await page.has_status("Waiting for the engine", "warning")
        await page.check_looks("waiting")
        async with engine.up():
            await page.has_status("Healthy", "good")
            await page.shows("No programs yet")
            await page.check_looks("empty")

            engine.state["ready"] = False
            await page.has_status("The engine is not ready", "bad")
            assert not await daemon.answers("/ready")

            engine.state["ready"], rank_of(engine)["disk_fault"] = True, "the disk does not answer"
            await page.has_status("The disk tier is out of use", "warning")
            assert (await daemon.call("GET", "/health"))["status"] == "degraded"

            async def fail(_):
                return web.json_response({}, status=500)

            async def fails_once_more():
                await chat(daemon, "unlucky")
                return "Turns are failing" in await page.text("#status")

            rank_of(engine)["disk_fault"], engine.generate = None, fail
            await until(fails_once_more, "turns have failed since the engine was ready again")
            await page.has_status("Turns are failing", "bad")
            await page.shows("failed: the engine answered 500", "#status")
            await page.says("unlucky", "Failed")
            await page.says("unlucky", "failed: the engine answered 500")
        await page.has_status("The engine is not answering", "bad")
        await page.check_looks("unhealthy")
        daemon.process.kill()
        await page.has_status("The daemon is not answering", "bad")


async def stage_a_slow_prefill_is_busy():
    async with fake_engine() as engine, run_daemon(engine.url) as daemon, watching(daemon) as page:
        await page.has_status("Healthy", "good")
        engine.awake.clear()
        turn = asyncio.create_task(chat(daemon, "long"))
        await page.has_status("Busy", "warning")
        await page.says("long", "Running")
        engine.awake.set()
        await turn
        await page.has_status("Healthy", "good")


async def stage_each_held_turn_has_its_own_reason():
    stored = [f"stored-{number}" for number in range(5)]
    # Beside a heavier class they would all find this engine full, and have that one reason.
    classes = classes_file('name = "interactive"\ntarget_wait_s = 2')
    async with busy_stack("--classes", classes) as (daemon, engine), watching(daemon) as page:
        add_disk(engine)
        for name in stored:
            own(engine, name, 1024, "disk")
        await page.says(stored[-1], "Disk 1K")
        # A daemon gives up on a read that never begins.
        for unit in rank_of(engine)["units"]:
            unit["locked"] = True
        held = [await hold(daemon, ROUTES[0], name, 4400) for name in (*stored, "cold")]
        await page.says("cold", "running turns lock HBM")
        await page.lists([*stored, "cold", "occupant"])
        rows, programs = await page.rows(), await daemon.programs()
        assert all("its KV is coming from disk" in rows[name] for name in stored)
        assert [programs[name]["held_for"] for name in (*stored, "cold")] == ["disk_read"] * 5 + ["hbm_locked"]
        assert await page.text("#classes [data-key=default] [data-label='Held now']") == "6"
        assert await page.text("#classes [data-key=interactive] [data-label=Target]") == "2 s"
        await page.check_looks("held")
        for request in held:
            request.cancel()
        await page.says("cold", "the client gave up at the gate")


async def stage_promised_room_is_drawn_and_overload_names_the_next_step():
    async with fake_engine() as engine, run_daemon(engine.url) as daemon, watching(daemon) as page:
        # Three turns fill the engine, and most of its memory.
        rank_of(engine)["tiers"]["dram"]["capacity_tokens"] = 2500
        rank_of(engine)["prefill"] = TIMED_PREFILL | {"seconds": 10.0}
        await daemon.has_read_the_state()
        finish = stall_turns(engine)
        turns = [asyncio.create_task(chat(daemon, f"cold-{number}", f"{number:04}" * 2000)) for number in range(40)]
        await page.shows("the engine has all that it can decode", "#programs")
        await page.shows("4.1K promised", ".tier.hbm")
        await page.shows("0 of 2.5K tokens", ".tier.dram")
        widths = "return [...document.querySelectorAll('.bar .promised')].map((part) => parseFloat(part.style.width))"
        in_hbm, in_dram = await page.script(widths)
        assert in_hbm == 100 and 50 < in_dram < 100
        await page.has_status("Overloaded", "warning")
        await page.shows("Add a replica, or run fewer agents", "#advice")
        await page.check_looks("promised")
        finish.set()
        await daemon.call("PUT", "/aginfer/mode", {"mode": "observe"})
        await asyncio.gather(*turns)


async def stage_many_programs_are_searched_paged_and_kept_in_order():
    agents = [f"agent-{number}" for number in range(100)]
    async with busy_stack() as (daemon, engine), watching(daemon) as page:
        for name in agents:
            await chat(daemon, name)
            own(engine, name, 48, "dram")
        await page.lists(["occupant", *agents[:24]])
        for name in reversed(agents[:24]):
            await chat(daemon, name)
        held = [await hold(daemon, ROUTES[0], name) for name in ("agent-99", "agent-50")]
        order = ["agent-99", "agent-50", "occupant", *agents[:50], *agents[51:99]]
        for start in range(0, 101, 25):
            await page.lists(order[start : start + 25])
            await page.click("#next")
        await page.shows("101 to 101 of 101")
        await page.type("#search", "ENT-9")
        await page.lists(["agent-99", "agent-9", *agents[90:99]])
        await page.click("#groups [value=held]")
        await page.lists(["agent-99"])
        await page.type("#search", "nobody")
        await page.shows("No program matches")
        for request in held:
            request.cancel()


async def stage_programs_are_filtered_by_class_and_a_reload_keeps_the_choices():
    targets_s = {"people": 150, "night": 5400, "other": 30}
    classes = classes_file(*(f'name = "{name}"\ntarget_wait_s = {target_s}' for name, target_s in targets_s.items()))
    async with busy_stack("--classes", classes) as (daemon, _), watching(daemon) as page:
        names = {f"{name}-{number}": name for number in range(17) for name in targets_s}
        held = [
            asyncio.create_task(chat(daemon, program, program * 2000, headers={"x-aginfer-class": name}))
            for program, name in names.items()
        ]
        await page.shows("51", "#groups [value=held]")
        await page.shows("2 min 30 s", "#classes [data-key=people]")
        await page.shows("1 h 30 min", "#classes [data-key=night]")
        await page.choose("#class-filter", "night")
        await page.type("#search", "-1")
        await page.click("#groups [value=held]")
        chosen = {name for name in names if name.startswith("night-1")}
        for _ in range(2):
            await page.shows("8", "#groups [value=held][aria-pressed=true]")
            await page.says("night-1", "running turns lock HBM")
            rows = await page.rows()
            assert rows.keys() == chosen and all("running turns lock HBM" in row for row in rows.values())
            choices = await page.script("return ['search', 'class-filter'].map((id) => window[id].value)")
            assert choices == ["-1", "night"]
            await page.reload()
        await page.check_looks("classes")
        await page.open(f"{daemon.base_url}/?span_s=7&group=none")
        await page.shows("52", "#groups [value=all][aria-pressed=true]")
        for request in held:
            request.cancel()


async def stage_the_estimates_say_what_they_are_set_against():
    estimates = {"agents": 10, "most_agents": 14, "longest_target_s": 600, "gain": 1.5, "rebuild_share": 0.4}
    async with fake_engine() as engine, run_daemon(engine.url) as daemon, watching(daemon) as page:
        await page.has_status("Healthy", "good")
        for target_s, wait in ((600, "the longest target in use, 10 min."), (None, "the target wait.")):
            reading = {"estimates": estimates | {"longest_target_s": target_s}, "mode": "active", "load": {}}
            text = await page.script(SHOW_ESTIMATES, reading)
            assert f"14 like them fit within {wait}" in text and "first come first served" in text


async def stage_a_turn_is_found_by_its_id_or_its_program():
    async with busy_stack() as (daemon, engine), watching(daemon) as page:
        quick = await chat(daemon, "研究 <b>", headers={"x-request-id": "<i>mine"})
        slow = await hold(daemon, ROUTES[0], "slow")
        await page.type("#turn", "slow")
        await page.shows("running turns lock HBM", "#turns .held")
        await page.check_looks("turn")
        engine.finish.set()
        await page.type("#turn", request_id := (await slow).headers["x-aginfer-request-id"])
        for text in (request_id, "Served after", "running turns lock HBM", "4 out"):
            await page.shows(text, "#turns .served")
        await page.type("#turn", "nobody")
        await page.shows("No recent turn has this request id or program")
        await page.script(LOSE_SEARCHES)
        await page.shows("The daemon did not answer this search")
        await page.reload()
        await page.says("slow", "Idle")
        await page.click("#programs tr:nth-child(2) button")
        for text in (quick.headers["x-aginfer-request-id"], "研究 <b>", "<i>mine", "Not held"):
            await page.shows(text, "#turns")


async def stage_ids_are_readable_distinct_and_only_text():
    swe, markup = "swebench-django__django-11", "<img/src=x/onerror=document.title=1>&amp;"
    names = ["研究助手", "José", f"{swe}099", f"{swe}133", "my agent", "my%20agent", markup, "__proto__", "x" * 256]
    async with fake_engine() as engine, run_daemon(engine.url) as daemon, watching(daemon) as page:
        for name in names:
            await chat(daemon, name)
        for number in range(3):
            await chat(daemon, markup, f"It is {number} o'clock. " * 200)
        await page.lists(names)
        await page.shows(f"the start of the prompt changes in {markup}", "#advice")
        await page.check_looks("ids")
        assert await page.script("return [document.title, document.images.length]") == ["aginfer", 1]
        loaded = await page.script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
        assert loaded and all(url.startswith(str(daemon.base_url)) for url in loaded)
        await page.type("#search", "助手")
        await page.lists(["研究助手"])


async def stage_a_second_tab_shows_the_same_and_a_restart_ends_nobody():
    env, port = {"AGINFER_TOKEN": "token"}, free_port()
    async with fake_engine() as engine:
        add_disk(engine)
        rank_of(engine)["prefill"] = TIMED_PREFILL
        with browser() as page:
            async with run_daemon(engine.url, port=port, env=env) as daemon:
                await page.open(f"{daemon.base_url}/#token=token")
                # The engine keeps none of the first turn, so the second rebuilds it.
                await chat(daemon, "agent", "x" * 20_000)
                await page.says("agent", "None cached")
                await daemon.has_read_the_state()
                await chat(daemon, "agent", "x" * 21_000)
                own(engine, "agent", 5000, "dram")
                rank_of(engine).update(prompt_tokens=1000, hit_tokens={"dram": 750}, disk_written_bytes=3 * 10**9)
                figures = "2 turns served", "About 0.5 s of prefill", "3 GB written", "Gave 75% of prompt tokens"
                for text in figures:
                    await page.shows(text)
                await page.open_in_new_tab(daemon.base_url)
                await page.says("agent", "Idle")
                assert [text for text in figures if text not in await page.text()] == []
                await page.click("#spans [value='3600']")
                await page.shows("1 hour", "#spans [aria-pressed=true]")
                await page.shows("2 turns served")
                assert re.search(r"Last [\d.]+ s", await page.text("#figures .axis"))
            async with run_daemon(engine.url, port=port, env=env):
                await page.says("agent", "Cached no turn since the daemon started")
                await page.says("agent", "DRAM 5K")


async def stage_works_at_the_gated_level_and_while_observing():
    flags = "--engine-kind", "stock", "--cache-tokens", 5000
    async with fake_engine() as engine, run_daemon(engine.url, *flags) as daemon, watching(daemon) as page:
        await chat(daemon, "agent", "x" * 4000)
        await page.has_status("Healthy", "good")
        await page.shows("Level: gated", "#level")
        await page.shows("no plugin", "#level")
        await page.shows("estimated from replies")
        await page.shows("1 turn served")
        await page.says("agent", "HBM 1K")
        await page.check_looks("gated")
        await daemon.call("PUT", "/aginfer/mode", {"mode": "observe"})
        await page.has_status("Observing", "good")
        await page.shows("Not measured while observing")

        async def is_asked_to_find_out():
            await chat(daemon, "agent", "x" * 5000)
            return "Find out whether the cache thrashes" in await page.steps()

        await until(is_asked_to_find_out, "turns have been observed since the change of mode")
        await page.shows("Unknown", "#figures")
        await page.shows("--enable-cache-report", "#figures")
        await page.shows("Its hits are not known", ".tier.hbm")
        await page.check_looks("unknown")


async def stage_takes_the_token_or_its_link_by_form_or_address():
    token = "a+token &more%"
    async with fake_engine() as engine, run_daemon(engine.url, env={"AGINFER_TOKEN": token}) as daemon:
        await daemon.post(ROUTES[0], json=CHAT | {"program_id": "private"})
        link = f"{daemon.base_url}/#token=a+token%20%26more%25"
        async with watching(daemon) as page:
            await page.shows("needs the daemon's token")
            await page.type("#token", "wrong")
            await page.shows("That is not this daemon's token")
            await page.check_looks("token")
            assert not await page.rows()
            for pasted in (token, link):
                await page.type("#token", pasted)
                await page.shows("private", "#programs")
                await page.script("sessionStorage.clear()")
                await page.shows("needs the daemon's token")
            await page.open(link)
            await page.has_status("Healthy", "good")
            assert "token" not in await page.script("return location.href")
        assert token not in daemon.process.log
        assert (await daemon.get("/aginfer/page", params={"span_s": 7})).status_code == 400


async def stage_follows_a_program_through_the_real_engines_tiers():
    async with stack(shared_engine()) as (daemon, engine), watching(daemon) as page:
        prompt = tokens(1027)
        await daemon.turn("walker", prompt)
        await page.says("walker", "HBM 1K")
        await page.shows("1K of 4.1K tokens", ".tier.hbm")
        await page.shows("Level: managed")
        await engine.move("walker", ["dram"], ["hbm"])
        await page.says("walker", "DRAM 1K")
        await engine.move("walker", ["disk"], ["dram"])
        await page.says("walker", "Disk 1K")
        # Past the gate, which may rightly rebuild so short a prompt on a machine whose disk is slow.
        assert (await engine.turn(None, prompt)).cached == 1024

        async def is_counted():
            reading = await daemon.call("GET", "/aginfer/page")
            return reading["wear"]["bytes_per_day"] and sum(tier["hit_share"] or 0 for tier in reading["tiers"])

        assert round(await until(is_counted, "the write and the hit are in the history"), 2) == 0.5
        await page.shows("Gave 50% of prompt tokens", ".tier.disk")
        # What the daemon reads ahead of a turn is in DRAM by the time that the engine looks for it.
        before = await daemon.metric("tier_hit_tokens_total", tier="disk")
        await engine.turn("reader", prompt := tokens(1027))
        await engine.move("reader", *TO_DISK)
        await engine.move("reader", ["dram"], [])
        await daemon.turn("reader", prompt)

        async def has_counted_the_read():
            return await daemon.metric("tier_hit_tokens_total", tier="disk") == before + 1024

        await until(has_counted_the_read, "the metric gives the disk what was read ahead")
        await page.shows("Gave 50% of prompt tokens", ".tier.disk")
        await page.shows("Gave 0% of prompt tokens", ".tier.dram")
        await daemon.call("DELETE", "/aginfer/programs/walker")
        await page.lists(["reader"])


async def stage_plain_overload_of_the_real_engine_has_estimates_and_a_step_for_its_class():
    async with stack(shared_engine(disk=False), "--target-wait-s", 0.2) as (daemon, _), watching(daemon) as page:
        async with agents_at_work(daemon, 20, 900):
            await page.shows("too many, by estimate", "#estimates", timeout_s=120)
            await page.shows("With stock SGLang in the same memory", "#estimates")
            await page.shows("Overloaded", "#status")
            await page.shows("the class default", "#advice")
            steps, estimates = await page.steps(), (await daemon.call("GET", "/aginfer/page"))["estimates"]
            assert steps.keys() <= {"Add a disk tier", "Use a KV codec", "Add a replica, or run fewer agents"}
            await page.check_looks("overload")
            await daemon.call("PUT", "/aginfer/mode", {"mode": "observe"})
            await page.shows("What aginfer would save", "#estimates")
        # They have all hung up, as those of a benchmark do.
        await page.has_status("Observing", "good")
        return f"{', '.join(steps)}; {estimates}"


async def stage_a_capped_class_on_the_real_engine_is_told_of_its_cap_only_once_it_is_late():
    capped = (f'name = "{name}"\nmax_running = 1\ntarget_wait_s = {s}' for name, s in (("calm", 500), ("rushed", 0.05)))
    async with stack(shared_engine(), "--classes", classes_file(*capped)) as (daemon, _), watching(daemon) as page:
        async with agents_at_work(daemon, 4, 100, "calm"):
            await page.shows("its class is at its cap", "#classes [data-key=calm]")
            await page.has_status("Healthy", "good")
            assert await page.steps() == {}
            async with agents_at_work(daemon, 12, 100, "rushed"):
                await page.shows("Turns of the class rushed are late because of their cap", "#advice")
                assert list(await page.steps()) == ["Raise max_running"]
        await page.has_status("Healthy", "good")


async def stage_the_real_engines_broken_disk_is_to_be_mended():
    shared = shared_engine()
    async with stack(shared) as (daemon, engine), watching(daemon) as page:
        await daemon.turn("agent", tokens(643))
        with unwritable(shared.disk_dir):
            await engine.move("agent", ["dram", "disk"], ["hbm"])
            await page.has_status("The disk tier is out of use", "warning")
            assert list(await page.steps()) == ["Mend the disk tier"]
            await page.check_looks("disk")
        await page.has_status("Healthy", "good")
        assert await page.steps() == {}


async def stage_a_crash_of_the_real_engine_is_no_overload_and_its_recovery_is_healthy():
    guarded = guarded_engine()
    async with guarded_daemon(guarded.url, "--target-wait-s", 5, port=guarded.daemon_port) as daemon:
        async with watching(daemon) as page, agents_at_work(daemon, 4, 500) as statuses:
            await until(lambda: statuses[200] > 8, "the agents are served")
            guarded.relaunch()
            await page.has_status("The engine is not answering", "bad")
            await until(lambda: statuses[502] > 8, "the agents have retried")
            assert await page.steps() == {}
            await page.check_looks("crash")
            served = statuses[200]
            await until(lambda: statuses[200] > served + 20, "they are served again", 240)
            await page.has_status("Healthy", "good")
            assert await page.steps() == {}

        async def agrees_with_the_metric():
            (waits,) = (await daemon.call("GET", "/aginfer/page"))["classes"]
            total_s, count = [await daemon.metric(f"gate_wait_seconds_{part}") for part in ("sum", "count")]
            return waits["mean_s"] == pytest.approx(total_s / count)

        await until(agrees_with_the_metric, "the mean time at the gate is the metric's")


async def stage_the_page_is_healthy_once_a_benchmark_has_ended():
    only_when_slow()
    async with stack(shared_engine()) as (daemon, _), watching(daemon) as page:
        with Process([*AGINFER, "bench", "--url", daemon.base_url]) as bench:
            assert await asyncio.to_thread(bench.popen.wait) == 0, bench.log

        async def age_s():
            return (await daemon.call("GET", "/aginfer/page"))["age_s"]

        async def has_sampled_since(ended_s):
            return await age_s() > ended_s

        await until(partial(has_sampled_since, await age_s()), "the history has the last turns")
        await page.reload()
        await page.has_status("Healthy", "good")
        await page.shows("more agents, by estimate", "#estimates")
        await page.check_looks("bench")


if __name__ == "__main__":
    main(globals())

"""The live page, in Chromium."""

import asyncio
import contextlib
import os
import re
import shutil
import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from selenium.webdriver import Chrome, ChromeOptions, ChromeService, Keys

from harness.clients import Client, tokens
from harness.daemons import run_daemon, stack
from harness.engines import shared_engine
from harness.fake_engine import CHAT, FakeEngine, fake_engine
from harness.overload import COLD_TOKENS, overload
from harness.processes import AGINFER, Process, free_port, scratch
from harness.stages import main, until

_FLAGS = "headless disable-gpu disable-quic disable-background-networking disable-component-update no-proxy-server"
_COLOURS_IN_ROW = """
const row = [...document.querySelectorAll("#programs tr")].find((row) => row.cells[0].textContent === arguments[0]);
const canvas = row.querySelector("canvas"), style = getComputedStyle(row);
const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
return ["reasoning", "acting", "paused", "hbm", "dram", "disk"].filter((name) => {
  const rgb = style.getPropertyValue(`--${name}`).match(/\\w\\w/g).map((hex) => parseInt(hex, 16));
  return pixels.some((_, at) => at % 4 === 0 && rgb.every((part, n) => Math.abs(pixels[at + n] - part) < 3));
});
"""


class Page:
    """Selenium blocks, and the event loop must go on running clients and fake engines."""

    def __init__(self, driver):
        self.driver = driver

    async def open(self, url):
        await asyncio.to_thread(self.driver.get, str(url))

    async def script(self, source, *arguments):
        return await asyncio.to_thread(self.driver.execute_script, source, *arguments)

    async def type_token(self, token):
        await asyncio.to_thread(lambda: self.driver.find_element("id", "token").send_keys(token, Keys.ENTER))

    async def shows(self, text):
        async def visible():
            return text in await self.script("return document.body.innerText")

        await until(visible, f"the page shows {text!r}")

    async def rows(self):
        cells = "[row.cells[0].textContent, row.cells[3].textContent]"
        return dict(await self.script(f"return [...document.querySelectorAll('#programs tr')].map((row) => {cells})"))

    async def says(self, program, text, colours=()):
        async def said():
            now = (await self.rows()).get(program, "")
            return text in now and set(colours) <= set(await self.script(_COLOURS_IN_ROW, program))

        await until(said, f"the row of {program} says {text!r} and has drawn {colours}")


@contextlib.contextmanager
def browser():
    binary, driver_binary = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver_binary):
        raise unittest.SkipTest("chromium and chromedriver are not installed")
    options = ChromeOptions()
    options.binary_location = binary
    for flag in [*_FLAGS.split(), f"user-data-dir={scratch()}", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.add_argument("--window-size=1200,900")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with Chrome(options, ChromeService(driver_binary)) as driver:
        yield Page(driver)
        # Refused and failed polls are expected. Script errors and blocked assets are not.
        assert not [entry for entry in driver.get_log("browser") if "aginfer/overview" not in entry["message"]]


async def stage_follows_a_program_through_the_tiers():
    async with stack(shared_engine()) as (daemon, engine):
        with browser() as page:
            await page.open(daemon.base_url)
            await page.shows("No programs yet")
            prompt = tokens(1027)
            await daemon.turn("walker", prompt)
            await page.says("walker", "Acting, KV in HBM", ["acting", "hbm"])
            await page.shows("1K of 4.1K tokens")
            await engine.move("walker", ["dram"], ["hbm"])
            await page.says("walker", "KV in DRAM", ["hbm", "dram"])
            await engine.move("walker", ["disk"], ["dram"])
            await page.says("walker", "KV on disk", ["hbm", "dram", "disk"])
            assert (await daemon.turn("walker", prompt)).cached == 1024
            await page.shows("served 50% of prompt tokens")
            await daemon.call("DELETE", "/aginfer/programs/walker")
            await page.says("walker", "Ended", ["hbm"])


async def stage_says_why_a_request_is_held():
    async with stack(shared_engine(disk=False)) as (daemon, _):
        with browser() as page:
            async with overload(daemon):
                await page.open(daemon.base_url)
                cold = asyncio.create_task(daemon.turn("cold", tokens(COLD_TOKENS)))
                await page.says("cold", "HBM and DRAM have no room for it", ["paused"])
                await page.says("warm-1", "Reasoning", ["reasoning"])
                assert await daemon.metric("gate_obstacle") == 1
                await daemon.call("PUT", "/aginfer/mode", {"mode": "observe"})
                await cold
            await page.shows("Observing")
            await page.says("cold", "Acting", ["paused", "acting"])


async def stage_takes_the_token_by_form_or_link():
    token = "a token&more"
    async with fake_engine() as engine, run_daemon(engine.url, env={"AGINFER_TOKEN": token}) as daemon:
        await daemon.post("/v1/chat/completions", json=CHAT | {"program_id": "private"})
        with browser() as page:
            await page.open(daemon.base_url)
            await page.shows("Needs the token")
            await page.type_token("wrong")
            await page.shows("does not match")
            assert not await page.rows()
            await page.type_token(token)
            await page.says("private", "Acting")

            await page.script("sessionStorage.clear()")
            await page.shows("Needs the token")
            await page.open(f"{daemon.base_url}/#token=a+token%26more")
            await page.shows("Scheduling")
            assert "token" not in await page.script("return location.href")
        assert token not in daemon.process.log


async def stage_serve_logs_a_made_up_token_and_never_a_chosen_one():
    for chosen in ("", "chosen-by-the-user"):
        port = free_port()
        flags = ["--device", "cpu", "--model", scratch(), "--disk-gb", 0, "--port", port, "--engine-port", free_port()]
        with Process([*AGINFER, "serve", *flags], {"AGINFER_TOKEN": chosen}) as serve:
            serve.wait_for_url(f"http://127.0.0.1:{port}/health", 60)
            url, _, made_up = re.search(r'"url": "(.*?)", "event": "live_page"', serve.log)[1].partition("#token=")
            assert bool(made_up) != bool(chosen) and "chosen" not in serve.log
            async with Client(url) as client:
                assert (await client.get("/aginfer/overview")).status_code == 401
                assert (
                    await client.get("/aginfer/overview", headers={"x-aginfer-token": made_up or chosen})
                ).is_success


async def stage_ids_stay_text_rows_stay_few_and_outages_show():
    engine, markup = FakeEngine(), "<img/src=x/onerror=document.title=1>&amp;"
    with browser() as page:
        async with run_daemon(engine.url, healthy=False) as daemon:
            async with engine.up():
                await page.open(daemon.base_url)
                for name in [*range(100), markup, "__proto__"]:
                    await daemon.post("/v1/chat/completions", json=CHAT | {"program_id": name})
                await page.says(markup, "Acting")
                await page.shows("the most active of 102")
                assert "__proto__" in await page.rows() and len(await page.rows()) <= 80
                assert await page.script("return [document.title, document.images.length]") == ["aginfer", 1]
            await page.shows("The engine is not answering")
            loaded = await page.script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
            assert loaded and all(url.startswith(str(daemon.base_url)) for url in loaded)
        await page.shows("The daemon is not answering")


if __name__ == "__main__":
    main(globals())

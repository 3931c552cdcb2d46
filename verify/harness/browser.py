"""The live page in Chromium."""

import asyncio
import atexit
import base64
import contextlib
import functools
import os
import re
import shutil
import unittest
from pathlib import Path

from selenium.webdriver import Chrome, ChromeOptions, ChromeService, Keys

from harness.processes import scratch
from harness.stages import until

DESKTOP_PX, PHONE_PX = 1280, 320
_FLAGS = "headless disable-gpu disable-quic disable-background-networking disable-component-update no-proxy-server"
_POLL = re.compile(r"aginfer/(page|turns)\?")
_HASTE = "{ const later = setTimeout; setTimeout = (action, delayMs) => later(action, delayMs / 4); }"
_NEXT_CHANGE = """
const [done] = arguments;
const observer = new MutationObserver(() => done(observer.disconnect()));
observer.observe(document, { subtree: true, childList: true, attributes: true });
setTimeout(() => done(observer.disconnect()), 2000);
"""
_CLICK = """
const target = document.querySelector(arguments[0]);
target.scrollIntoView({ block: "center" });
const { x, y, width, height } = target.getBoundingClientRect();
const isOnTop = target.contains(document.elementFromPoint(x + width / 2, y + height / 2));
if (isOnTop) target.click();
return isOnTop;
"""
_ROWS = """
const text = (row, part) => row.querySelector(part).innerText;
const rows = [...document.querySelectorAll("#programs tr")];
return rows.map((row) => [text(row, ".id"), `${text(row, ".now")} ${text(row, ".kv")}`]);
"""
_STEPS = """
return [...document.querySelectorAll("#steps li")].map((step) => [...step.children].map((part) => part.textContent));
"""
_FAULTS = """
const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
function luminance(colours) {
  for (pen.fillStyle of colours) pen.fillRect(0, 0, 1, 1);
  const [red, green, blue] = [...pen.getImageData(0, 0, 1, 1).data].map((part) => part / 255)
    .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4));
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
}
const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
const faults = [];
for (const element of document.body.querySelectorAll("*")) {
  const hasText = [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
  if (!hasText || !element.checkVisibility() || element.closest(":disabled")) continue;
  const pair = [luminance(behind(element)), luminance([getComputedStyle(element).color])];
  const contrast = (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05);
  const isCut = element.clientWidth && element.scrollWidth > element.clientWidth + 1;
  if (contrast < 4.5) faults.push(`${element.textContent}: a contrast of ${contrast}`);
  if (isCut || element.getBoundingClientRect().right > arguments[0]) faults.push(`${element.textContent}: cut off`);
}
for (const cell of document.querySelectorAll("tbody :is(td, th) + td")) {
  const [left, right] = [cell.previousElementSibling, cell].map((each) => each.getBoundingClientRect());
  const padding = parseFloat(getComputedStyle(cell.previousElementSibling).paddingRight);
  const isBeside = cell.checkVisibility() && right.left > left.left && right.top < left.bottom;
  if (isBeside && right.left - left.right + padding < 10) faults.push(`${cell.textContent}: runs into its neighbour`);
}
return faults;
"""


class Page:
    """Selenium blocks, and the event loop must go on running clients and fake engines."""

    def __init__(self, driver):
        self.driver = driver

    async def open(self, url):
        """Its timers run four times as fast, so that it asks the daemon more often."""
        await self._ask("Page.addScriptToEvaluateOnNewDocument", {"source": _HASTE})
        await asyncio.to_thread(self.driver.get, str(url))

    async def open_in_new_tab(self, url):
        await asyncio.to_thread(self.driver.switch_to.new_window, "tab")
        await self.open(url)

    async def script(self, source, *arguments):
        return await asyncio.to_thread(self.driver.execute_script, source, *arguments)

    async def click(self, selector):
        """It aims and clicks in one step, since a refresh between the two can move the target."""
        await self._find(selector)
        assert await self.script(_CLICK, selector), f"{selector} is covered"

    async def choose(self, selector, value):
        menu = await self._find(selector)
        await asyncio.to_thread(lambda: menu.find_element("css selector", f"option[value='{value}']").click())

    async def reload(self):
        await asyncio.to_thread(self.driver.refresh)

    async def type(self, selector, text):
        """In place of what the field has."""
        keys = Keys.CONTROL + "a" + Keys.NULL, Keys.DELETE, text, Keys.ENTER
        await asyncio.to_thread((await self._find(selector)).send_keys, *keys)

    async def text(self, selector="body"):
        source = (
            "const found = document.querySelector(arguments[0]); return found?.checkVisibility() && found.innerText"
        )
        return await self.script(source, selector) or ""

    async def shows(self, text, selector="body", timeout_s=30.0):
        async def is_shown():
            return text in await self.text(selector)

        await self._until(is_shown, f"{selector} shows {text!r}", timeout_s)

    async def has_status(self, title, tone):
        await self.shows(title, f"#health[data-tone={tone}] h3")

    async def steps(self):
        """What each says, by its title."""
        return dict(await self.script(_STEPS))

    async def rows(self):
        """What each says, by the name that it shows, in order."""
        return dict(await self.script(_ROWS))

    async def lists(self, names):
        async def is_listed():
            return list(await self.rows()) == list(names)

        await self._until(is_listed, f"the rows are {names}")

    async def says(self, name, text):
        async def is_said():
            return text in (await self.rows()).get(name, "")

        await self._until(is_said, f"the row of {name} says {text!r}")

    async def check_looks(self, name):
        """All text is whole and legible, at both widths, light and dark. Pictures go to VERIFY_SCREENSHOTS."""
        for width_px, scheme in ((PHONE_PX, "dark"), (PHONE_PX, "light"), (DESKTOP_PX, "dark"), (DESKTOP_PX, "light")):
            await self._emulate(width_px, scheme)
            if folder := os.environ.get("VERIFY_SCREENSHOTS"):
                await self._photograph(Path(folder) / f"{name}-{width_px}-{scheme}.png", width_px)
            assert await self.script(_FAULTS, width_px) == [], (width_px, scheme, await self.script(_FAULTS, width_px))

    async def _find(self, selector):
        """Most of the page is hidden until its first refresh."""
        source = "const found = document.querySelector(arguments[0]); return found?.checkVisibility() && found"
        return await until(lambda: self.script(source, selector), f"{selector} is shown")

    async def _until(self, condition, what, timeout_s=30.0):
        async def holds():
            return await condition() or await asyncio.to_thread(self.driver.execute_async_script, _NEXT_CHANGE)

        await until(holds, what, timeout_s)

    async def _emulate(self, width_px, scheme):
        metrics = {"width": width_px, "height": 900, "deviceScaleFactor": 1, "mobile": width_px == PHONE_PX}
        await self._ask("Emulation.setDeviceMetricsOverride", metrics)
        await self._ask("Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]})

    async def _photograph(self, path, width_px):
        clip = {"x": 0, "y": 0, "width": width_px, "height": await self.script("return document.body.scrollHeight")}
        shot = await self._ask("Page.captureScreenshot", {"captureBeyondViewport": True, "clip": clip | {"scale": 1}})
        path.write_bytes(base64.b64decode(shot["data"]))

    async def _ask(self, command, arguments):
        return await asyncio.to_thread(self.driver.execute_cdp_cmd, command, arguments)


@functools.cache
def _chromium():
    """One serves every stage, since it takes seconds to start."""
    binary, driver_binary = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver_binary):
        raise unittest.SkipTest("chromium and chromedriver are not installed")
    options = ChromeOptions()
    options.binary_location = binary
    for flag in [*_FLAGS.split(), f"user-data-dir={scratch()}", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.add_argument(f"--window-size={DESKTOP_PX},900")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    driver = Chrome(options, ChromeService(driver_binary))
    atexit.register(driver.quit)
    return driver


@contextlib.contextmanager
def browser():
    """A new tab. It is closed afterwards, with any that were opened from it."""
    driver = _chromium()
    blank = driver.current_window_handle
    driver.switch_to.new_window("tab")
    try:
        yield Page(driver)
    except AssertionError:
        print(f"--- the page\n{driver.find_element('tag name', 'body').text}\n{driver.get_log('browser')}")
        raise
    finally:
        for tab in set(driver.window_handles) - {blank}:
            driver.switch_to.window(tab)
            driver.close()
        driver.switch_to.window(blank)
    # Refused and failed polls are expected. Script errors and blocked assets are not.
    assert not [entry for entry in driver.get_log("browser") if not _POLL.search(entry["message"])]

"""A report in headless Chromium, as its reader sees it."""

import contextlib
import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from distlog.record.history import History
from distlog.report.html.page import page

# No name resolves, so neither the page nor the browser's own services can reach anything.
_OFFLINE = [
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-breakpad",
    "--disable-sync",
    "--no-pings",
]


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium: apt-get install chromium")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=_OFFLINE, timeout=60_000)


@contextlib.contextmanager
def reading(browser, folder, scheme="light"):
    """The folder's report, drawn. Leaving fails if it logged an error or asked for anything."""
    path = folder / "report.html"
    path.write_bytes(page(History(folder)))
    errors, requests = [], []
    with browser.new_context(viewport={"width": 1280, "height": 2000}, color_scheme=scheme) as context:
        tab = context.new_page()
        tab.set_default_timeout(90_000)
        tab.on(
            "console", lambda message: message.type in ("error", "warning") and errors.append(message.text)
        )
        tab.on("pageerror", lambda error: errors.append(error.stack))
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(path.as_uri())
        drawn(tab)
        yield tab
    assert errors == []
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [path.as_uri()]


def drawn(tab):
    tab.wait_for_selector("main[aria-busy=false]")


def area(tab, selector):
    """The box inside a plot's axes."""
    tab.locator(selector).scroll_into_view_if_needed()
    drawn(tab)
    return tab.locator(f"{selector} .nsewdrag").first.bounding_box()


def tooltip(tab, x, y):
    tab.mouse.move(0, 0)
    tab.wait_for_selector("#tip", state="hidden")
    tab.mouse.move(x, y)
    return tab.wait_for_selector("#tip").inner_text()


def tooltip_in(tab, selector, across=0.5, down=0.5):
    box = area(tab, selector)
    return tooltip(tab, box["x"] + across * box["width"], box["y"] + down * box["height"])


def tooltip_at_most_orange(tab, selector):
    """Goes by the pixels on the screen, since a cell that is in the data could still be too small to see."""
    box = area(tab, selector)
    pixels = np.array(Image.open(io.BytesIO(tab.screenshot(clip=box))).convert("RGB"), int)
    orange = pixels[:, :, 0] - pixels[:, :, 2]
    blocks = np.lib.stride_tricks.sliding_window_view(orange, (3, 3)).min(axis=(2, 3))
    assert blocks.max() > 150, "nothing stands out"
    y, x = np.unravel_index(blocks.argmax(), blocks.shape)
    return tooltip(tab, box["x"] + x + 1.5, box["y"] + y + 1.5)


def drag(tab, selector, start, end):
    """Each end is a share of the plot's width and height."""
    box = area(tab, selector)
    start, end = ((box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, end))
    tab.mouse.move(*start)
    tab.mouse.down()
    tab.mouse.move(*end, steps=3)
    tab.mouse.up()
    tab.wait_for_selector("#reset")
    drawn(tab)

"""Headless Chromium, driven by Playwright."""

import contextlib
import os
import shutil

import pytest

from tools import npm_packages

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 740}
MARKUP = "<img src=x onerror=alert(1)><b>'bold'</b>"
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-pings"]


@contextlib.contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.fail("The browser tests need Chromium on PATH: `sudo apt-get install chromium`.")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        pytest.fail("The browser tests need Playwright, but none of its browsers: `pip install playwright`.")
    npm_packages.install_all()  # for a checkout that has not been installed itself
    with sync_playwright() as playwright:
        # Chromium's sandbox cannot run as root.
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET, chromium_sandbox=os.geteuid() != 0)
        with contextlib.closing(browser):
            yield browser


def expect(locator):
    """Playwright's own, imported late so that the default suite can be collected without it."""
    from playwright.sync_api import expect

    expect.set_options(timeout=20_000)
    return expect(locator)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def sign_in(page, key):
    page.get_by_label("Admin key").fill(key)
    page.keyboard.press("Enter")


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


_VISIBLE_TEXT = """root => {
  const [texts, range] = [document.createTreeWalker(root, NodeFilter.SHOW_TEXT), new Range()];
  let [seen, last] = ["", null];
  for (let node; (node = texts.nextNode()); ) {
    for (let at = 0; at < node.length; at++) {
      range.setStart(node, at), range.setEnd(node, at + 1);
      const box = range.getBoundingClientRect();
      const here = document.elementsFromPoint(box.x + box.width / 2, box.y + box.height / 2);
      const isClear = getComputedStyle(node.parentElement).color === "rgba(0, 0, 0, 0)";
      if (!box.width || isClear || !here.includes(node.parentElement)) continue;
      seen += (last && (Math.abs(box.left - last.right) > 6 || box.top >= last.bottom - 2) ? " " : "") + node.data[at];
      last = box;
    }
  }
  return seen;
}"""


def visible_text(locator):
    """The characters that are painted and not clipped, with a space wherever there is a gap."""
    return locator.evaluate(_VISIBLE_TEXT)


def page_width(page):
    return page.evaluate("document.documentElement.scrollWidth")


def slow_double_click(page, target, wait, *arguments):
    """The second click comes once the page has changed under the pointer, as `wait(*arguments)` tells."""
    target.hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        if count == 1:
            wait(*arguments)
    page.wait_for_load_state("networkidle")

"""The browser reaches the proxy through nginx under a sub-path, which the pages must allow for."""

import contextlib
import re

import pytest
import requests

from tests.front.monitoring.figures import ADMIN_KEY
from tests.support.browser import DESKTOP, expect, sign_in
from tests.support.nginx import start_nginx
from tests.support.waiting import free_port, wait_until

SERVER = """
server {{
    listen 127.0.0.1:{port};
    location /llm/ {{
        proxy_pass {front}/;
        proxy_http_version 1.1;
        proxy_set_header Upgrade $http_upgrade;
        proxy_set_header Connection $http_connection;
        proxy_set_header Host $http_host;
    }}
}}
"""


@pytest.fixture(scope="module")
def site(_shared, tmp_path_factory):
    """The address of the proxy's root."""
    folder, port = tmp_path_factory.mktemp("nginx"), free_port()
    nginx = start_nginx(folder, SERVER.format(port=port, front=_shared[1].url))
    url = f"http://127.0.0.1:{port}/llm/"
    try:
        wait_until(lambda: requests.get(url, timeout=5).ok, "nginx")
        yield url
    finally:
        nginx.kill()


@contextlib.contextmanager
def watched_page(browser, site, front_url):
    """Fails its test on a script error, a breach of the content policy, or a request to anywhere else."""
    context = browser.new_context(viewport=DESKTOP, base_url=site, locale="en-GB", timezone_id="Asia/Kolkata")
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    page, faults, ours = context.new_page(), [], (site, front_url, "blob:")
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda message: re.search("Security Policy|Trusted", message.text) and faults.append(message))
    page.on("request", lambda request: request.url.startswith(ours) or faults.append(request.url))
    yield page
    context.close()
    assert faults == []


@pytest.fixture
def page(browser, site, stack):
    with watched_page(browser, site, stack.url) as page:
        yield page


@pytest.fixture
def admin(page):
    page.goto("admin")
    sign_in(page, ADMIN_KEY)
    expect(page.get_by_role("heading", name="Backends")).to_be_visible()
    return page


@pytest.fixture
def change_settings(stack):
    """Saves settings and waits until the front has them. The module's own come back afterwards."""
    before = dict(stack.settings)

    def change(**changes):
        reloads = stack.fronts[0].log.count("Reloaded")
        stack.save(**changes)
        wait_until(lambda: stack.fronts[0].log.count("Reloaded") > reloads, "the settings to be reloaded")

    yield change
    if stack.settings != before:
        stack.settings = before
        change()

"""Join tokens and joined workers on the admin page, in headless Chromium."""

import pytest

from tests.front.monitoring.figures import ADMIN_KEY
from tests.support.browser import button, expect
from tests.support.joining import start_worker, wait_joined

pytestmark = pytest.mark.large

SETTINGS = {"admin_key": ADMIN_KEY}


def test_a_token_is_made_used_and_revoked(admin, stack, site, rig):
    admin.get_by_role("link", name="Join tokens").click()
    button(admin, "New token").click()
    admin.get_by_label("Name").last.fill("desk")
    admin.get_by_label("Models").last.fill("qwen-*, other")
    button(admin, "Make the token").click()
    variable, _, _, url, *_ = admin.locator("#new-join-command").inner_text().split()
    assert url == site.rstrip("/")
    button(admin, "Done").click()

    engine = rig.backend(models=["qwen-1"])
    worker = start_worker(stack.folder, url, engine.url, "one", token=variable.partition("=")[2])
    try:
        wait_joined(stack, worker, "desk/one")
        expect(admin.locator("#token-list")).to_contain_text("1 of 64")
        admin.get_by_role("link", name="Overview").click()
        shown = admin.locator(".backend", has_text="desk/one")
        expect(shown).to_contain_text("joined")
        assert worker.terminate() == 0
        expect(shown).to_contain_text("Away")
        expect(admin.locator("#figures")).to_contain_text("the workers of qwen-1 are away")

        worker.start()
        wait_joined(stack, worker, "desk/one")
        admin.get_by_role("link", name="Join tokens").click()
        button(admin, "Revoke the join token desk").click()
        button(admin.get_by_role("dialog"), "Revoke").click()
        assert worker.popen.wait(20) == 1
        expect(admin.locator("#token-list")).to_contain_text("There are no join tokens")
    finally:
        worker.kill()

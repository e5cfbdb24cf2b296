"""The real SillyTavern, on loopback, worked through its page in headless Chromium."""

import json
import re
from contextlib import contextmanager

import requests
import yaml

from tests.support.installs import node_modules, path_with_node
from tests.support.processes import Process
from tests.support.waiting import free_port, wait_until

PACKAGE = "sillytavern@1.19.0"
KEY = "tavern-secret"
LEADS_OUTSIDE = re.compile(r"^https?://(?!127\.0\.0\.1:)|/api/(horde|openrouter)/")
OFFLINE = {
    "listen": False,
    "browserLaunch": {"enabled": False},
    "whitelistDockerHosts": False,
    "enableDownloadableTokenizers": False,
    "enableServerPluginsAutoUpdate": False,
    "extensions": {"enabled": False, "autoUpdate": False, "models": {"autoDownload": False}},
}


def _write_settings(package, folder, proxy_hosts):
    """As a new user has them, past the welcome dialog and away from AI Horde, which the page would call."""
    settings = json.loads((package / "default/content/settings.json").read_text("utf-8"))
    settings |= {"firstRun": False, "main_api": "textgenerationwebui", "amount_gen": 16, "max_context": 2048}
    settings["textgenerationwebui_settings"]["temp"] = settings["kai_settings"]["temp"] = 0
    settings["oai_settings"] |= {"chat_completion_source": "custom", "openai_max_tokens": 16, "temp_openai": 0}
    (folder / "data/default-user").mkdir(parents=True)
    (folder / "data/default-user/settings.json").write_text(json.dumps(settings))
    overrides = [{"hosts": proxy_hosts, "headers": {"X-API-KEY": KEY}}]  # for the two types with no key field
    (folder / "config.yaml").write_text(yaml.safe_dump(OFFLINE | {"requestOverrides": overrides}))


@contextmanager
def sillytavern(browser, folder, proxy_hosts):
    package, port = node_modules("sillytavern", PACKAGE) / "sillytavern", free_port()
    _write_settings(package, folder, proxy_hosts)
    options = ["--port", port, "--configPath", folder / "config.yaml", "--dataRoot", folder / "data"]
    server = Process(
        ["node", package / "server.js", *options], folder / "server.log", {"PATH": path_with_node()}, package
    )
    try:
        wait_until(lambda: requests.get(f"http://127.0.0.1:{port}", timeout=60).ok, "SillyTavern to start", 240)
        page = browser.new_page(viewport={"width": 1000, "height": 900}, reduced_motion="reduce")
        page.set_default_timeout(45_000)
        page.route(LEADS_OUTSIDE, lambda route: route.abort())
        page.goto(f"http://127.0.0.1:{port}", timeout=120_000)
        page.wait_for_selector(".welcomePanel", timeout=120_000)
        yield Tavern(page)
    finally:
        server.kill()


class Tavern:
    def __init__(self, page):
        self.page = page

    def connect(self, kind, url, model):
        """Fills in the connection panel, and waits until the page calls itself connected."""
        page = self.page
        if not page.locator("#rm_api_block.openDrawer").count():
            page.click("#API-status-top")
        if kind == "chat":
            page.select_option("#main_api", "openai")
            page.fill("#custom_api_url_text", url + "/v1")
            page.fill("#api_key_custom", KEY)
            page.fill("#custom_model_id", model)
            self._press_connect("#api_button_openai")
        elif kind == "kobold":
            page.select_option("#main_api", "kobold")
            page.fill("#api_url_text", url + "/api")
            self._press_connect("#api_button")
        else:
            page.select_option("#main_api", "textgenerationwebui")
            page.select_option("#textgen_type", kind)
            page.fill(f"#{'textgenerationwebui' if kind == 'ooba' else kind}_api_url_text", url)
            if kind != "ollama":
                page.fill(f"#api_key_{kind}", KEY)
            self._press_connect("#api_button_textgenerationwebui")
            if kind in ("vllm", "aphrodite", "ollama"):
                page.select_option(f"#{kind}_model", model, force=True)
        page.click("#API-status-top")

    def _press_connect(self, button):
        self.page.wait_for_selector(f"{button}:not(.disabled)")
        with self.page.expect_response("**/status"):
            self.page.dispatch_event(button, "click")  # a list of earlier addresses may be covering it
        self.page.wait_for_selector(f"{button}:not(.disabled)")
        self.page.wait_for_function("SillyTavern.getContext().onlineStatus !== 'no_connection'")

    def send(self, text, stream):
        """Starts a new chat with this message."""
        self.page.evaluate(
            """async stream => {
                $('#streaming_textgenerationwebui, #streaming_kobold, #stream_toggle')
                    .prop('checked', stream).trigger('input').trigger('change');
                toastr.remove();
                await (await import('/script.js')).newAssistantChat({ temporary: true });
                const { eventSource, eventTypes } = SillyTavern.getContext();
                window.hasEnded = false;
                eventSource.once(eventTypes.GENERATION_ENDED, () => { window.hasEnded = true; });
            }""",
            stream,
        )
        self.page.fill("#send_textarea", text)
        self.page.click("#send_but")

    def reply(self):
        self.page.wait_for_function("window.hasEnded")
        self.page.wait_for_selector("#send_but")
        return self.page.inner_text("#chat .last_mes .mes_text").strip()

    def wait_to_show(self, text):
        self.page.locator("#chat .last_mes .mes_text, .toast-message").filter(has_text=text).first.wait_for()

    def stop(self):
        self.page.click("#mes_stop")

    def count_tokens(self, text):
        return self.page.evaluate("text => SillyTavern.getContext().getTokenCountAsync(text, 0)", text)

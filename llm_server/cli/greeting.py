"""What `serve` prints once it is up: the URL, the models, and a command to try."""

import http.client
import json
import shlex
import time
from typing import Any

import click

from llm_server.settings.loading import Source
from llm_server.settings.model import Settings

SECONDS_TO_WAIT_FOR_BACKENDS = 4


def local_address(settings: Settings) -> str:
    """How this machine reaches `listen`."""
    host, _, port = settings.listen.rpartition(":")
    return f"{ {'0.0.0.0': '127.0.0.1', '[::]': '[::1]'}.get(host, host) }:{port}"


class Greeter:
    def __init__(self, settings: Settings, source: Source) -> None:
        self._source = source
        self._settings = settings
        self._address = local_address(settings)
        self._answering_since: float | None = None

    def greet_if_ready(self) -> bool:
        try:
            is_ready = self._get("/ready")[0] == 200
            self._answering_since = self._answering_since or time.monotonic()
            if not is_ready and time.monotonic() - self._answering_since < SECONDS_TO_WAIT_FOR_BACKENDS:
                return False
            status, listed = self._get("/v1/models")
            needs_key = status == 401
            if needs_key and (key := next((key.key for key in self._settings.keys if key.key), None)):
                listed = self._get("/v1/models", {"Authorization": f"Bearer {key}"})[1]
        except (OSError, ValueError, http.client.HTTPException):
            return False
        click.echo(self._text(is_ready, [entry["id"] for entry in listed.get("data", ())], needs_key))
        return True

    def _get(self, path: str, headers: dict[str, str] | None = None) -> tuple[int, Any]:
        connection = http.client.HTTPConnection(self._address, timeout=2)
        try:
            connection.request("GET", path, headers=headers or {})
            response = connection.getresponse()
            return response.status, json.load(response)
        finally:
            connection.close()

    def _text(self, is_ready: bool, models: list[str], needs_key: bool) -> str:
        url = f"http://{self._address}"
        body = {"model": models[0]} if models else {}
        question = {
            "messages": [{"role": "user", "content": "What is the capital of France?"}],
            "max_tokens": 40,
            "temperature": 0,
        }
        login = ' -H "Authorization: Bearer $KEY"' if needs_key else ""
        make_key = self._source.command("keys add NAME")
        about_key = f"Put a key in KEY first. This makes one: KEY=$({make_key})\n" if needs_key else ""
        if not is_ready:
            found = "none yet; a backend joins when it comes up"
        else:
            found = ", ".join(json.dumps(name)[1:-1] for name in models) or "see /v1/models, with a key"
        return (
            f"\nllm-server is running at {url} (API: {url}/v1, admin page: {url}/admin)\n"
            f"Models: {found}\n{about_key}\n"
            f"  curl {url}/v1/chat/completions{login} -H 'Content-Type: application/json' "
            f"-d {shlex.quote(json.dumps(body | question))}\n"
        )

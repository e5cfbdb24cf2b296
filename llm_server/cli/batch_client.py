"""A running server's Files and Batches, as the `batch` commands use them."""

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import click
import requests
from urllib3.filepost import encode_multipart_formdata

from llm_server.protocol.jsonio import Json

T = TypeVar("T")

TIMEOUT_SECONDS = 120
PIECE_BYTES = 2**18
SECONDS_BETWEEN_TRIES = 1


class ServerAway(click.ClickException):
    """The server did not answer, or cannot just now."""


class BatchClient:
    def __init__(self, url: str, key: str | None) -> None:
        self.url = url
        self._session = requests.Session()
        if key:
            self._session.headers["Authorization"] = f"Bearer {key}"

    def json(self, method: str, path: str, **options: Any) -> Json:
        with self._call(method, path, **options) as response:
            body: Json = response.json()
        return body

    def upload(self, path: Path) -> Json:
        with path.open("rb") as file:
            form = _Form(file, path.name)
            return self.json("POST", "/files", data=form, headers={"Content-Type": form.content_type})

    def download(self, file_id: str, target: BinaryIO) -> None:
        """Appends the file to `target`, or leaves that as it was."""
        start = target.tell()
        try:
            with self._call("GET", f"/files/{file_id}/content", stream=True) as response:
                target.writelines(response.iter_content(PIECE_BYTES))
        except ServerAway:
            target.truncate(target.seek(start))
            raise

    @contextlib.contextmanager
    def _call(self, method: str, path: str, **options: Any) -> Iterator[requests.Response]:
        try:
            with self._session.request(method, f"{self.url}/v1{path}", timeout=TIMEOUT_SECONDS, **options) as response:
                if not response.ok:
                    raise (ServerAway if response.status_code in (502, 503, 504) else click.ClickException)(
                        _message_in(response)
                    )
                yield response
        except requests.RequestException as error:
            problem = f"No llm-server answered at {self.url} ({type(error).__name__})"
            raise ServerAway(f"{problem}. Start one, or give its address with --url.") from None


def patiently(call: Callable[[], T]) -> T:
    """Waits out a server that is away. A batch outlives a restart, so the command that follows it should too."""
    has_said_so = False
    while True:
        try:
            return call()
        except ServerAway:
            if not has_said_so:
                click.echo("\nThe server is away. Waiting for it.", err=True)
            has_said_so = True
            time.sleep(SECONDS_BETWEEN_TRIES)


def _message_in(response: requests.Response) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        fix = " This command takes it as --key, or $LLM_SERVER_KEY." if response.status_code == 401 else ""
        return f"{response.json()['error']['message']}{fix}"
    return f"{response.url} answered {response.status_code}."


class _Form:
    """An upload that is read as it is sent. `requests` would build its own form in memory."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        marker = secrets.token_hex(16).encode()
        fields: Any = {"purpose": "batch", "file": (name.encode(errors="replace").decode(), marker)}
        form, self.content_type = encode_multipart_formdata(fields)
        self._head, _, self._tail = form.partition(marker)
        self._file = file

    def __len__(self) -> int:
        return len(self._head) + os.fstat(self._file.fileno()).st_size + len(self._tail)

    def __iter__(self) -> Iterator[bytes]:
        yield self._head
        while piece := self._file.read(PIECE_BYTES):
            yield piece
        yield self._tail

"""Puts the text of each file in a chat in the file's place, since engines read no files."""

import base64
import hashlib
import sys
import time
from collections import OrderedDict
from typing import Any, NamedTuple

from gevent import subprocess
from gevent.lock import Semaphore

from llm_server.gateway import pdf_text
from llm_server.protocol.history import notice
from llm_server.protocol.jsonio import Json
from llm_server.runtime.pacing import Limiter

MAX_PAGES = 300
MAX_CHARACTERS = 400_000
CHARACTERS_PER_TOKEN_OF_CONTEXT = 2  # so one file fills about half of a context at most
CHARACTERS_PER_REQUEST = 4_000_000  # a small PDF may hold much text, and a request many PDFs
SECONDS_PER_PDF = 10
SECONDS_PER_REQUEST = 20  # after which no more of its PDFs are begun
READER_MEMORY = 512 * 2**20
READERS = 2
CACHED_FILES, CACHED_CHARACTERS = 1000, 8_000_000


class _Text(NamedTuple):
    text: str
    is_whole: bool


_NOTHING = _Text("", False)


def holds_files(body: Json) -> bool:
    messages = body.get("messages")
    return isinstance(messages, list) and any(_is_file(part) for message in messages for part in _parts(message))


class Documents:
    """PDFs are read by child processes, one at a time for each client. A history repeats them, so texts are kept."""

    def __init__(self) -> None:
        self._readers = Semaphore(READERS)
        self._turns = Limiter()
        self._texts: OrderedDict[tuple[str, bytes], _Text] = OrderedDict()

    def inline(self, body: Json, client: str, context: int | None) -> Json:
        most = min(MAX_CHARACTERS, CHARACTERS_PER_TOKEN_OF_CONTEXT * (context or MAX_CHARACTERS))
        deadline, left = time.monotonic() + SECONDS_PER_REQUEST, CHARACTERS_PER_REQUEST

        def text_part(file: Json) -> Json:
            nonlocal left
            read = self._read(file["file_data"], client, deadline) if left > 0 else _NOTHING
            left -= len(text := _shown(read, file.get("filename"), most))
            return {"type": "text", "text": text}

        def with_texts(message: Any) -> Any:
            if not any(map(_is_file, parts := _parts(message))):
                return message
            parts = [text_part(part["file"]) if _is_file(part) else part for part in parts]
            texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
            is_plain = all(isinstance(text, str) for text in texts)
            return message | {"content": "\n\n".join(filter(None, texts)) if is_plain else parts}

        return body | {"messages": [with_texts(message) for message in body["messages"]]}

    def _read(self, encoded: str, client: str, deadline: float) -> _Text:
        try:
            data = base64.b64decode(encoded.partition(",")[2] if encoded.startswith("data:") else encoded)
            if b"%PDF-" not in data[:1024]:
                return _Text(data.decode("utf-8-sig"), True)
        except ValueError:
            return _NOTHING
        key = (client, hashlib.sha256(data).digest())  # by client, or its speed would tell what others have sent
        if key not in self._texts:
            with self._turns.place(client, 1), self._readers:
                if key not in self._texts:
                    if time.monotonic() > deadline:
                        return _NOTHING
                    self._keep(key, _read_pdf(data))
        self._texts.move_to_end(key)
        return self._texts[key]

    def _keep(self, key: tuple[str, bytes], text: _Text) -> None:
        self._texts[key] = text
        while len(self._texts) > CACHED_FILES or sum(len(t.text) for t in self._texts.values()) > CACHED_CHARACTERS:
            self._texts.popitem(last=False)


def _shown(read: _Text, name: object, most: int) -> str:
    pieces = [notice(f"The file {name[:200]!r}") if isinstance(name, str) else "", read.text[:most]]
    if not read.text:
        pieces.append(notice("No text could be read from this file. It may be scanned, locked, damaged or too large"))
    elif len(read.text) > most or not read.is_whole:
        pieces.append(notice("The rest of this file was left out"))
    return "\n".join(filter(None, pieces))


def _read_pdf(data: bytes) -> _Text:
    limits = (MAX_PAGES, MAX_CHARACTERS, SECONDS_PER_PDF, READER_MEMORY)
    command = [sys.executable, "-P", pdf_text.__file__, *map(str, limits)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as reader:
        try:
            output, _ = reader.communicate(data, timeout=2 * SECONDS_PER_PDF)  # on a busy machine it gets less CPU
        except subprocess.TimeoutExpired:
            reader.kill()
            output, _ = reader.communicate()
    return _Text(output.decode(errors="replace").strip(), reader.returncode == 0)


def _parts(message: Any) -> list[Any]:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list) else []


def _is_file(part: Any) -> bool:
    file = part.get("file") if isinstance(part, dict) else None
    return isinstance(file, dict) and isinstance(file.get("file_data"), str)

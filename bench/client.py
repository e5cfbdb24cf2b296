"""The load client's connection: it keeps a reply's bytes and times, and leaves parsing until the reply is over."""

import asyncio
import json
import re
import time
from dataclasses import dataclass, field

from bench.framing import MessageReader

TOKEN = re.compile(rb'"content": ?"[^"]')


@dataclass
class Reply:
    sent_at: float
    status: int = 0
    pieces: list[bytes] = field(default_factory=list)
    tokens: int = 0  # events with text so far; one whose start is split between two reads is missed
    first_token_at: float | None = None
    last_token_at: float | None = None
    longest_silence: float = 0.0  # between two tokens; a keep-alive does not end it
    ended_at: float | None = None
    complete: bool = False  # the HTTP message reached its end

    @property
    def body(self):
        return b"".join(self.pieces)

    @property
    def first_token_ms(self):
        return (self.first_token_at - self.sent_at) * 1000


class Connection(MessageReader):
    def __init__(self):
        super().__init__()
        self.reply = None
        self._ended = None
        self._reusable = True

    @classmethod
    async def open(cls, port):
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    @property
    def usable(self):
        return self._reusable and not self.transport.is_closing()

    async def exchange(self, path, body=None, headers=None, method=None):
        """POST the body as JSON, or GET if there is none. A broken connection gives an incomplete reply."""
        content = b"" if body is None else json.dumps(body).encode()
        lines = [
            f"{method or ('POST' if content else 'GET')} {path} HTTP/1.1",
            f"Host: 127.0.0.1:{self.transport.get_extra_info('peername')[1]}",
            "Content-Type: application/json",
            f"Content-Length: {len(content)}",
            *(f"{name}: {value}" for name, value in (headers or {}).items()),
        ]
        request = "\r\n".join(lines).encode() + b"\r\n\r\n" + content
        self.reply = Reply(sent_at=time.monotonic())
        self._ended = asyncio.get_running_loop().create_future()
        if self.transport.is_closing():
            self._finish()
        else:
            self.transport.write(request)
        await self._ended
        return self.reply

    def close(self):
        self.transport.close()

    def on_head(self, first_line, headers):
        self.reply.status = int(first_line.split()[1])
        self._reusable = headers.get("connection", "").lower() != "close"

    def on_body(self, piece):
        reply = self.reply
        reply.pieces.append(piece)
        if tokens := len(TOKEN.findall(piece)):
            now = time.monotonic()
            reply.tokens += tokens
            reply.longest_silence = max(reply.longest_silence, now - (reply.last_token_at or now))
            reply.first_token_at, reply.last_token_at = reply.first_token_at or now, now

    def on_end(self):
        self.reply.complete = True
        self._finish()

    def connection_lost(self, error):
        self._finish()

    def _finish(self):
        if self._ended and not self._ended.done():
            self.reply.ended_at = time.monotonic()
            self._ended.set_result(None)


async def fetch(port, path, body=None, headers=None, method=None):
    connection = await Connection.open(port)
    try:
        return await connection.exchange(path, body, headers, method)
    finally:
        connection.close()

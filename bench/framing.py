"""Just enough HTTP/1.1 for the engine and the client, which share the cores with what they measure."""

import asyncio

STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


class MessageReader(asyncio.Protocol):
    """Splits a connection's bytes into messages and calls `on_head`, `on_body` and `on_end` for each."""

    def __init__(self):
        self.transport = None
        self._buffer = b""
        self._step = self._read_head
        self._remaining = 0
        self._chunked = False

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self._buffer += data
        position = 0
        while (advanced := self._step(position)) is not None:
            position = advanced
        self._buffer = self._buffer[position:]

    def _read_head(self, position):
        end = self._buffer.find(b"\r\n\r\n", position)
        if end < 0:
            return None
        first_line, *lines = self._buffer[position:end].decode("latin-1").split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        self._chunked = headers.get("transfer-encoding") == "chunked"
        self._remaining = int(headers.get("content-length", 0))
        self._step = self._read_chunk_size if self._chunked else self._read_body
        self.on_head(first_line, headers)
        return end + 4

    def _read_chunk_size(self, position):
        # The search starts past the line break that closes the previous chunk; no size line is shorter than that.
        end = self._buffer.find(b"\r\n", position + 1)
        if end < 0:
            return None
        self._remaining = int(self._buffer[position:end], 16)
        self._step = self._read_body if self._remaining else self._read_last_line
        return end + 2

    def _read_body(self, position):
        piece = self._buffer[position : position + self._remaining]
        if piece:
            self._remaining -= len(piece)
            self.on_body(piece)
        if self._remaining:
            return position + len(piece) if piece else None
        if self._chunked:
            self._step = self._read_chunk_size
        else:
            self._end_message()
        return position + len(piece)

    def _read_last_line(self, position):
        if len(self._buffer) < position + 2:
            return None
        self._end_message()
        return position + 2

    def _end_message(self):
        self._step = self._read_head
        self.on_end()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def response(body, status=b"200 OK"):
    return b"HTTP/1.1 %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)

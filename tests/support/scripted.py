"""A backend that does what a test tells it to. It is for timing and faults; real engines have their own tests.

Set `backend.script` to a function of a `Call`. The default one counts: " 0", " 1", ... up to `max_tokens`,
and carries on from a partial reply, so any reply can be checked with `counting(n)`.
"""

import contextlib
import fcntl
import io
import json
import re
import select
import socket
import struct
import termios
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from werkzeug.formparser import MultiPartParser

from tests.support.waiting import free_port, wait_until


def counting(count, start=0):
    return "".join(f" {number}" for number in range(start, start + count))


class HungUp(Exception):
    """The proxy closed the connection."""


class Call:
    """One POST that the backend received."""

    def __init__(self, backend, handler, body):
        self.backend, self.path, self.headers, self.body = backend, handler.path, handler.headers, body
        self.is_chat = "messages" in body
        self.is_open = True
        self._handler, self.socket = handler, handler.connection
        self._has_started = False

    @property
    def text(self):
        """The prompt, or the first user message."""
        if not self.is_chat:
            return self.body.get("prompt")
        return next((message.get("content") for message in self.body["messages"] if message["role"] == "user"), None)

    @property
    def proxy_has_left(self):
        try:
            poller = select.poll()
            poller.register(self.socket, select.POLLIN)
            return bool(poller.poll(0)) and not self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except (OSError, ValueError):
            return True

    @property
    def has_been_read(self):
        """Whether the proxy has taken all that was sent so far out of the kernel's buffers."""
        ours, theirs = (f":{address[1]:04X}" for address in (self.socket.getsockname(), self.socket.getpeername()))
        rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
        queues = [row[4] for row in rows if {row[1][-5:], row[2][-5:]} == {ours, theirs}]
        return queues == ["00000000:00000000"] * 2

    def wait(self, event=None, seconds=None):
        """Until the event is set or the time is up; with neither, until the proxy hangs up."""
        event, left = event or threading.Event(), float("inf") if seconds is None else seconds
        while left > 0 and not event.wait(min(left, 0.01)):
            left -= 0.01
            if self.proxy_has_left:
                raise HungUp

    def json(self, body, status=200):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.is_open = False
        self.socket.sendall(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(data), data))

    def write(self, data, media_type=b"text/event-stream"):
        """Raw bytes of a streamed body."""
        if not self._has_started:
            self._has_started = True
            head = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nTransfer-Encoding: chunked\r\n\r\n" % media_type
            self.socket.sendall(head)
        self.socket.sendall(b"%x\r\n%b\r\n" % (len(data), data))

    def encode(self, text=None, finish=None, index=0, **delta):
        if self.is_chat:
            part = {"delta": delta if text is None else {**delta, "content": text}}
        else:
            part = {"text": text or ""}
        return self._event(choices=[{"index": index, **part, "finish_reason": finish}])

    def _event(self, **fields):
        kind = "chat.completion.chunk" if self.is_chat else "text_completion"
        chunk = {"id": f"upstream-{id(self)}", "object": kind, "created": 1, "model": "upstream-name", **fields}
        return b"data: %b\n\n" % json.dumps(chunk, ensure_ascii=False).encode()

    def send(self, text=None, finish=None, **delta):
        self.write(self.encode(text, finish, **delta))

    def send_usage(self, prompt, generated, **more):
        usage = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated, **more}
        self.write(self._event(choices=[], usage=usage))

    def end(self, marker=True):
        self.is_open = False
        if marker:
            self.write(b"data: [DONE]\n\n")
        self.write(b"")

    def reset(self):
        """Break the connection, as a crash does."""
        self._handler.close_connection = True
        with contextlib.suppress(ValueError, AssertionError):  # a reset drops what the kernel has not sent yet
            wait_until(lambda: not any(fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4))), timeout=1)
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.socket.shutdown(socket.SHUT_RDWR)

    @property
    def counted_so_far(self):
        last = self.body["messages"][-1] if self.is_chat else None
        partial = (last["content"] if last["role"] == "assistant" else "") if last else str(self.body["prompt"])
        return len(re.search(r"( 0( \d+)*)?$", partial)[0].split())

    def count(self, pace=0.0, before_token=lambda number: None):
        """The default reply. Its prompt is 7 tokens, plus any that it continues from."""
        start, count = self.counted_so_far, self.body.get("max_tokens", 3)
        if not self.body.get("stream"):
            for number in range(start, start + count):
                before_token(number)
                self.wait(seconds=pace)
            text = counting(count, start)
            part = {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
            usage = {"prompt_tokens": 7 + start, "completion_tokens": count, "total_tokens": 7 + start + count}
            choices = [{"index": 0, **part, "finish_reason": "length"}]
            kind = "chat.completion" if self.is_chat else "text_completion"
            self.json(
                {"id": "upstream", "object": kind, "created": 1, "model": "x", "choices": choices, "usage": usage}
            )
            return
        if self.is_chat:
            self.send("", role="assistant")
        for number in range(start, start + count):
            before_token(number)
            self.wait(seconds=pace)
            self.send(f" {number}")
        self.send(finish="length")
        if (self.body.get("stream_options") or {}).get("include_usage"):
            self.send_usage(7 + start, count)
        self.end()


def _form(data, boundary):
    """Each name's list of values. A file is its name, media type and bytes."""
    fields, files = MultiPartParser().parse(io.BytesIO(data), boundary.encode(), len(data))
    uploads = {name: [(f.filename, f.mimetype, f.read()) for f in given] for name, given in files.lists()}
    for _, file in files.items(multi=True):
        file.close()
    return dict(fields.lists()) | uploads


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.backend.connections.add(self.connection)
        with contextlib.suppress(OSError, HungUp):
            super().handle()
        self.server.backend.connections.discard(self.connection)

    def do_GET(self):
        backend = self.server.backend
        call = Call(backend, self, {})
        backend.gets.append(call)
        if route := backend.route(self.path):
            route(call)
        else:
            call.json({"error": {"message": "no such route"}}, 404)

    def do_POST(self):
        backend = self.server.backend
        data = self.rfile.read(int(self.headers["Content-Length"] or 0))
        is_form = self.headers.get_content_type() == "multipart/form-data"
        call = Call(backend, self, _form(data, self.headers.get_boundary()) if is_form else json.loads(data or b"{}"))
        if route := backend.route(self.path):
            route(call)
            return
        if not call.body and self.path.startswith("/v1/"):
            call.json({"error": {"message": "the request is empty"}}, 400)
            return
        with backend.lock:  # on a busy machine, the proxy may have left this very call before it was read
            backend.open = [each for each in (*backend.open, call) if each.is_open and not each.proxy_has_left]
            backend.most_open = max(backend.most_open, len(backend.open))
            backend.calls.append(call)
        try:
            backend.script(call)
        finally:
            self.close_connection |= call.is_open
            call.is_open = False


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class ScriptedBackend:
    def __init__(self, models=("m",), owner="vllm", context=None, host="127.0.0.1", tls=None):
        self.host, self.port, self._tls = host, free_port(), tls
        self.url = f"http{'s' * bool(tls)}://{f'[{host}]' if ':' in host else host}:{self.port}"
        self.listing = [{"id": name, "owned_by": owner, "max_model_len": context} for name in models]
        self.lock = threading.Lock()
        self.connections = set()
        self._server = None
        self.forget()

    def forget(self):
        """Back to the default behaviour, with nothing recorded."""
        self.script = Call.count
        self.routes = {"/v1/models": lambda call: call.json({"data": self.listing})}  # path -> function of a Call
        self.calls, self.gets, self.open, self.most_open = [], [], [], 0

    def route(self, path):
        return self.routes.get(path) or self.routes.get(path.partition("?")[0])

    @property
    def open_calls(self):
        return [call for call in self.calls if call.is_open and not call.proxy_has_left]

    def start(self):
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        self._server = type("Server", (_Server,), {"address_family": family})((self.host, self.port), _Handler)
        self._server.backend = self
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    @contextlib.contextmanager
    def overloaded(self):
        """Meanwhile its backlog is full, so a new connection waits to be made."""
        server = self._server
        server.shutdown()
        server.socket.listen(0)
        with socket.create_connection((self.host, self.port)):
            try:
                yield
            finally:
                server.server_activate()
                threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def close_port(self):
        server, self._server = self._server, None
        if server:
            server.shutdown()
            server.server_close()

    def stop(self):
        """As if it had been killed."""
        self.close_port()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

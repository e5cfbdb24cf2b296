"""The gunicorn worker, and the options that it needs."""

import contextlib
import functools
import resource
import time
from typing import Any, NamedTuple

import gevent
from gevent.pool import Pool
from gevent.server import StreamServer
from gunicorn.sock import ssl_context
from gunicorn.workers.ggevent import GeventWorker

from llm_server.gateway.core import Gateway
from llm_server.protocol.errors import ApiError
from llm_server.server.connections import ClientSocket, Connections
from llm_server.settings.model import Settings

KEEP_ALIVE_SECONDS = 75  # longer than nginx keeps an idle upstream connection
FILES_FOR_OTHER_USES = 256
SECONDS_FOR_REQUESTS_IN_TRANSIT = 0.5


def gunicorn_options(settings: Settings) -> dict[str, Any]:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return {
        "bind": settings.listen,
        "workers": settings.web_processes,
        "worker_class": "llm_server.server.gunicorn_worker.FrontWorker",
        "worker_connections": max(64, min(files, 2**20) - FILES_FOR_OTHER_USES),
        "backlog": 4096,
        "keepalive": KEEP_ALIVE_SECONDS,
        "graceful_timeout": 10**6,  # the worker keeps timeouts.drain itself, and that may change while it runs
        "control_socket_disable": True,
        "forwarded_allow_ips": "",
        "loglevel": "error",  # its warnings quote malformed requests
    }


class _Listening(NamedTuple):
    """Stands in for the listening socket, which a drain closes while its connections go on."""

    address: Any

    def getsockname(self) -> Any:
        return self.address


class FrontWorker(GeventWorker):  # type: ignore[misc]
    """gunicorn's gevent worker, but it sheds idle connections, and drains without cutting a reply."""

    def run(self) -> None:
        self._gateway: Gateway = self.wsgi.extensions["gateway"]
        config: Any = self.cfg  # gunicorn reads some twenty of these for each request, through a slow __getattr__
        config.__dict__.update({name: getattr(config, name) for name in config.settings})
        self._in_request: set[Any] = set()
        self._connections = Connections(self.worker_connections)
        self._gateway.settings.note_addresses(listener.getsockname() for listener in self.sockets)
        self._gateway.start()
        tls = {"ssl_context": ssl_context(self.cfg)} if self.cfg.is_ssl else {}
        pool, servers = Pool(self.worker_connections), []
        for listener in self.sockets:
            listener.setblocking(True)
            handle = functools.partial(self.handle, _Listening(listener.getsockname()))
            server = StreamServer(listener, handle, spawn=pool, **tls)
            server.max_accept = 1 if self.cfg.workers > 1 else 100
            server.start()
            servers.append(server)
        while self.alive:
            self.notify()
            gevent.sleep(0.25)
        for server in servers:
            server.close()
        self._drain()

    def _drain(self) -> None:
        gateway, began = self._gateway, time.monotonic()
        deadline = began + gateway.settings.current.timeouts.drain
        gateway.is_draining = True
        while len(self._connections) and (now := time.monotonic()) < deadline + 1:
            if now > began + SECONDS_FOR_REQUESTS_IN_TRANSIT:
                self._connections.close_idle(spare=self._in_request)
            if now > deadline:
                for inference in gateway.requests:
                    message = "The server is shutting down, and this request outlasted timeouts.drain."
                    inference.abort(ApiError(503, message, "shutting_down", retry_after=1))
            self.notify()
            gevent.sleep(0.05)
        with contextlib.suppress(gevent.Timeout), gevent.Timeout(5):
            gateway.stop()

    def handle(self, listener: Any, client: Any, addr: Any) -> None:
        wrapped = ClientSocket(client, self._connections)
        self._connections.opened(wrapped)
        try:
            super().handle(listener, wrapped, addr)
        finally:
            self._connections.closed(wrapped)

    def handle_request(self, listener_name: Any, req: Any, sock: Any, addr: Any) -> None:
        self._begin_request(sock)
        try:
            super().handle_request(listener_name, req, sock, addr)
        except TimeoutError:
            raise StopIteration from None  # the client stopped reading; this is how gunicorn is told to close
        finally:
            self._end_request(sock)
        sock.settimeout(None)
        if not self.alive:
            raise StopIteration

    def _begin_request(self, client: Any) -> None:
        self._in_request.add(client)
        self._connections.mark_idle(client)
        client.settimeout(self._gateway.settings.current.timeouts.client)

    def _end_request(self, client: Any) -> None:
        self._in_request.discard(client)
        client.forget_reads()
        self._connections.mark_idle(client)

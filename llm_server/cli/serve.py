"""`serve`: everything on one machine."""

import contextlib
import importlib.util
import logging
import queue
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from llm_server.cli import private_redis
from llm_server.cli.common import INSTANCE_VARIABLE, config_option, follow_or_exit, listen_option, raise_open_file_limit
from llm_server.cli.engine import ENGINE_LIBRARIES
from llm_server.cli.greeting import Greeter
from llm_server.cli.supervisor import Supervisor
from llm_server.runtime import logs
from llm_server.settings import values
from llm_server.settings.loading import Source

log = logging.getLogger(__name__)

LLM_SERVER = (sys.executable, "-P", "-m", "llm_server")


def _read_backends(context: click.Context, option: click.Parameter, urls: tuple[str, ...]) -> list[str]:
    try:
        return [values.backend_url(url.strip()) for url in urls]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@config_option
@click.option("--backend", "backends", metavar="URL", multiple=True, callback=_read_backends, help="Add an engine.")
@click.option("--model", metavar="NAME", help="Also run the bundled engine, with this model from the hub or a folder.")
@listen_option
def serve(config: Path | None, backends: list[str], model: str | None, overrides: dict[str, str]) -> None:
    """Run Redis, a front and a daemon, and restart any that dies.

    With no backend and no config file, it serves a small model on the bundled engine.
    """
    source = Source.find(config).overridden(cluster=[{"backend_url": url} for url in backends], **overrides)
    live = follow_or_exit(source)
    settings = live.current
    wants_engine = model is not None or (source.path is None and not backends)
    if wants_engine and not all(importlib.util.find_spec(name) for name in ENGINE_LIBRARIES):
        raise click.ClickException(
            "Name an engine with --backend URL, or add the bundled one in the checkout: pip install '.[engine]'"
        )
    logs.configure(settings.log_format)
    raise_open_file_limit()
    with private_redis.own_data_dir(settings.data_dir) as supervisor:
        _require_free_port(settings.listen)  # only now have the children of a killed `serve` let go of it
        stop = _StopRequest(supervisor)
        for setting, role in (("redis_url", private_redis.QUEUE), ("records_url", private_redis.RECORDS)):
            if getattr(settings, setting) is None:
                source = source.overridden(**{setting: private_redis.start_redis(supervisor, settings.data_dir, role)})
        if wants_engine:
            source = source.overridden(cluster=[*source.overrides["cluster"], _start_engine(supervisor, stop, model)])
        if not stop.is_set:
            environment = source.environment() | live.environment()
            supervisor.start("daemon", [*LLM_SERVER, "daemon"], environment | {INSTANCE_VARIABLE: secrets.token_hex(4)})
            supervisor.start("web front", [*LLM_SERVER, "web"], environment)
            _wait_for_start(supervisor, stop, Greeter(settings, source).greet_if_ready)
        while not stop.is_set:
            private_redis.restore_sockets(supervisor, settings.data_dir)
            supervisor.restart_the_dead()
            stop.wait_for_signal(0.1 if supervisor.first_dead() else 1)
        log.info("Stopping once open requests have finished. Press Ctrl-C again to stop now.")


def _start_engine(supervisor: Supervisor, stop: "_StopRequest", model: str | None) -> dict[str, str]:
    """Waits while the model downloads and loads. Returns its `cluster` entry."""
    port, key = _free_port(), secrets.token_urlsafe(24)
    command = [*LLM_SERVER, "engine", "--port", str(port), *(["--model", model] if model else [])]
    supervisor.start("bundled engine", command, {"LLM_SERVER_ENGINE_KEY": key})

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    _wait_for_start(supervisor, stop, is_listening)
    return {"backend_url": f"http://127.0.0.1:{port}", "api_key": key, "mode": "openai"}


def _wait_for_start(supervisor: Supervisor, stop: "_StopRequest", has_started: Callable[[], bool]) -> None:
    while not stop.is_set and not has_started():
        if dead := supervisor.first_dead():
            raise click.ClickException(f"The {dead.name} could not start; its own message is above.")
        time.sleep(0.1)


class _StopRequest:
    def __init__(self, supervisor: Supervisor) -> None:
        self.is_set = False
        self._supervisor = supervisor
        self._signals = queue.SimpleQueue[None]()  # unlike an Event, it is safe in a handler
        signal.signal(signal.SIGCHLD, lambda *_: self._signals.put(None))
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGHUP, lambda *_: None)  # the children follow the file by themselves

    def _on_signal(self, *_: Any) -> None:
        self._supervisor.is_in_a_hurry, self.is_set = self.is_set, True
        self._signals.put(None)

    def wait_for_signal(self, seconds: float) -> None:
        """Returns early once a child has ended, or a stop is asked for."""
        with contextlib.suppress(queue.Empty):
            self._signals.get(timeout=seconds)


def _require_free_port(listen: str) -> None:
    host, _, port = listen.rpartition(":")
    try:
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise click.ClickException(f"Cannot listen on {listen}: {reason}. Choose another with --listen.") from None


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])

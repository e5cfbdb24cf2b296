"""The engine process's life: take the port, load the model, serve until told to stop."""

import asyncio
import logging
import os
import secrets
import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address

from aiohttp import web
from yarl import URL

from llm_server.engine.async_engine import AsyncEngine
from llm_server.engine.errors import EngineError
from llm_server.engine.http.app import create_app
from llm_server.engine.http.conversations import load_conversation
from llm_server.engine.http.registration import Registration
from llm_server.engine.http.service import Service
from llm_server.engine.options import EngineOptions
from llm_server.settings.values import refuse_placeholder

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SHUTDOWN_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str
    port: int
    model_names: Sequence[str]
    conv_template: str
    key: str | None = field(repr=False)
    no_key: bool
    controller: str | None = field(repr=False)
    worker_address: str | None = field(repr=False)
    heartbeat_seconds: float
    ray_address: str | None
    ray_workers: int


def serve(engine_options: EngineOptions, options: ServerOptions) -> None:
    """Whatever can be refused quickly is refused before the model loads."""
    conversation = load_conversation(options.conv_template)
    controller = _read_url("--controller", options.controller)
    worker_address = _read_url("--worker-address", options.worker_address)
    with _bind(options.host, options.port) as listener:
        key = _choose_key(options, ip_address(listener.getsockname()[0]).is_loopback)
        # Until it serves, there is nothing to save, and an orderly exit would wait for a download to finish.
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: os._exit(0))
        service = Service(AsyncEngine(engine_options, options.ray_address, options.ray_workers), options.model_names)
        address = URL.build(scheme="http", host=listener.getsockname()[0], port=listener.getsockname()[1])
        registration = None
        if controller:
            own_address = worker_address or address
            registration = Registration(controller, own_address, key, service.status, options.heartbeat_seconds)
        asyncio.run(_run(service, create_app(service, conversation, key), listener, address, registration))


async def _run(
    service: Service, app: web.Application, listener: socket.socket, address: URL, registration: Registration | None
) -> None:
    engine, told_to_stop = service.engine, asyncio.Event()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, told_to_stop.set)
    # Cancelling the handler of a client that has left is what aborts its request.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        async with engine:
            await web.SockSite(runner, listener).start()
            log.info(
                "Serving %s at %s (%s, %d slots, %d tokens of context)",
                *(", ".join(service.model_names), address),
                *(engine.card.runner_name, engine.options.slots, engine.card.context_length),
            )
            duties = [told_to_stop.wait(), engine.wait_until_stopped(), *([registration.run()] if registration else [])]
            done, pending = await asyncio.wait(map(asyncio.create_task, duties), return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            done.pop().result()
            if not told_to_stop.is_set():
                engine.check_running()
    finally:
        await runner.cleanup()  # after the engine has stopped, so that every open request gets its error


def _choose_key(options: ServerOptions, is_on_loopback: bool) -> str | None:
    """An open engine beyond loopback would be a way around the proxy's keys and quotas."""
    if options.key:
        try:
            refuse_placeholder(options.key, "--key")
        except ValueError as error:
            raise EngineError(f"{error}.") from None
        return options.key
    if is_on_loopback or options.no_key:
        return None
    if options.controller:
        return secrets.token_urlsafe(24)  # the controller learns it from the registration
    raise EngineError(f"{options.host} is beyond loopback. Set --key, or let everyone in with --no-key.")


def _bind(host: str, port: int) -> socket.socket:
    """Bound but not yet listening, so connections are refused while the model loads."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise EngineError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port.") from error
    return listener


def _read_url(flag: str, text: str | None) -> URL | None:
    if text is None:
        return None
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise EngineError(f"{flag} must be a URL such as http://host:8400.")
    return url

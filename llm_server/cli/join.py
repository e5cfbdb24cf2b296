"""`join`: offers this machine's engine to a proxy, by dialling out. It needs no config file and no Redis."""

import contextlib
import logging
import os
import re
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from math import inf
from typing import Any, get_args
from urllib.parse import urlsplit

import click
import gevent
from gevent import monkey
from gevent.event import Event
from pydantic import ValidationError

from llm_server.cli.common import raise_open_file_limit
from llm_server.join.hello import Hello
from llm_server.protocol.endpoints import ModelKind
from llm_server.runtime import logs
from llm_server.runtime.reaper import Reaper
from llm_server.settings import values
from llm_server.settings.model import Backend, Mode

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "LLM_SERVER_JOIN_TOKEN"
KEY_VARIABLE = "LLM_SERVER_BACKEND_KEY"
GRACE_SECONDS = 10  # between SIGTERM and SIGKILL, for an engine that it has started
SECONDS_BETWEEN_CHECKS = 0.5


@click.command(
    epilog=f"The token is read from {TOKEN_VARIABLE}, and the engine's API key, if it has one, from {KEY_VARIABLE}."
)
@click.argument("url")
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@click.option("--backend", "backend_url", required=True, metavar="URL", help="The engine, as this machine reaches it.")
@click.option("--name", help="Shown after the token's name. Default: the host name and the engine's port.")
@click.option("--model", "models", multiple=True, metavar="NAME[=ITS-NAME]", help="Offer only these. Default: all.")
@click.option("--slots", "concurrent_gens", type=int, help="Requests at once. Default: as for a configured backend.")
@click.option("--mode", type=click.Choice(get_args(Mode)), help="Its protocol. Default: recognised by asking it.")
@click.option("--kind", type=click.Choice(get_args(ModelKind)), help="What its models are for.")
@click.option("--context-length", type=int, help="Tokens per request. Default: what it reports.")
@click.option("--cache-tokens", type=int, help="The size of its KV cache. Default: what it reports.")
@click.option("--continues-replies/--no-continues-replies", default=None, help="Default: by kind of engine.")
@click.option("--drain", type=click.FloatRange(0, 10**6), default=15, help="Seconds for replies to end after SIGTERM.")
@click.option("--load-timeout", type=click.FloatRange(1, 10**6), default=1800, help="Seconds for COMMAND to be ready.")
@click.option("--allow-http", is_flag=True, help="Send the token and prompts unencrypted beyond this machine.")
def join(
    url: str, command: tuple[str, ...], drain: float, load_timeout: float, allow_http: bool, **described: Any
) -> None:
    """Offer an engine to the proxy at URL, by dialling out.

    With a COMMAND, it starts the engine, and stops it when it leaves. Exits with 1 if the proxy refuses it, or if that
    engine fails.
    """
    monkey.patch_all()
    logs.configure("text")
    logging.getLogger("websockets").setLevel(logging.CRITICAL)  # a lost connection is no reason for a traceback
    raise_open_file_limit()

    from llm_server.join.worker import Refused, Worker

    url, token = _proxy_url(url), _token()
    if url.startswith("http:") and not (allow_http or values.is_loopback(url)):
        raise click.UsageError("The token and people's prompts would be unencrypted. Use https://, or --allow-http.")
    engine, hello = _read_options(**described)
    worker, stop, hurry = Worker(url, token, hello, engine), Event(), Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        gevent.signal_handler(number, lambda: (hurry if stop.is_set() else stop).set())

    def serve() -> str:
        """Returns what has gone wrong."""
        if problem := _wait_for(engine, load_timeout if command else inf):
            return f"The engine was not ready within {load_timeout:g} s (--load-timeout): {problem}."
        try:
            worker.stay_joined()
        except Refused as refusal:
            return f"Cannot join {url}. {refusal}"

    with _started(command) as ended:
        serving = gevent.spawn(serve)
        endings: list[Any] = [stop, serving, *ended]
        (first,) = gevent.wait(endings, count=1)
        serving.kill()
        if first is stop:
            log.info("Leaving. Replies have %g s to end, or until a second signal", drain)
        worker.leave(drain if first is stop else 0, hurry)
    if first is not stop:
        raise click.ClickException(logs.printable(first.get()))


def _proxy_url(text: str) -> str:
    try:
        return values.web_url(text if "://" in text else f"https://{text}").removesuffix("/v1")
    except ValueError:
        raise click.BadParameter(
            "write the proxy's address, such as https://llm.example.edu", param_hint="URL"
        ) from None


def _token() -> str:
    """Takes it out of the environment, which the engine inherits."""
    token = os.environ.pop(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch("[!-~]+", token):
        raise click.UsageError(f"Set {TOKEN_VARIABLE} to the token that the proxy's admin has given you.")
    return token


def _read_options(backend_url: str, name: str | None, models: tuple[str, ...], **rest: Any) -> tuple[Backend, Hello]:
    rest["models"] = {ours: theirs or ours for ours, _, theirs in (each.partition("=") for each in models)} or None
    try:
        engine = Backend(backend_url=backend_url, api_key=os.environ.get(KEY_VARIABLE) or None, hosted=False, **rest)
        host = re.sub(r"[^\w-]", "-", socket.gethostname().partition(".")[0], flags=re.ASCII)[:50]
        name = name or f"{host}-{urlsplit(engine.public_url).port or 80}"
        return engine, Hello(protocol=1, name=name, instance=secrets.token_hex(16), **rest)
    except ValidationError as error:
        problem = error.errors()[0]
        field = str(problem["loc"][0])
        options = (each.opts[0] for each in join.params if each.name == field)
        reason = problem["msg"].removeprefix("Value error, ")
        raise click.BadParameter(reason, param_hint=next(options, KEY_VARIABLE)) from None


def _wait_for(engine: Backend, seconds: float) -> str | None:
    """Waits until the engine passes the proxy's own health check. Returns why it fails, if the time runs out."""
    from llm_server.backends.recognise import adapter_for
    from llm_server.backends.transport import Transport
    from llm_server.workers.faults import BACKEND_FAULTS, describe_fault
    from llm_server.workers.health import CHECK_TIMEOUT_SECONDS

    problem, deadline = "", time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            with gevent.Timeout(CHECK_TIMEOUT_SECONDS, TimeoutError("no answer to a health check")):
                adapter_for(engine, Transport(engine)).describe()
            return None
        except BACKEND_FAULTS as error:
            before, problem = problem, describe_fault(error).replace("its api_key", KEY_VARIABLE)
            if problem != before:
                log.info("Waiting for the engine at %s: %s", engine.public_url, problem)
        gevent.sleep(SECONDS_BETWEEN_CHECKS)
    return problem


@contextlib.contextmanager
def _started(command: tuple[str, ...]) -> Iterator[list[Any]]:
    """Runs the engine, which ends with this process however that ends. Gives a greenlet that says why it has exited."""
    if not command:
        yield []
        return
    reaper = Reaper(GRACE_SECONDS)
    try:
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        except OSError as error:
            raise click.ClickException(f"Cannot run {command[0]}: {error.strerror}.") from None
        reaper.watch([process.pid])
        yield [gevent.spawn(lambda: f"The engine exited with status {process.wait()}.")]
    finally:
        reaper.reap()

"""`check --probe`: tries everything that the config names."""

import contextlib
import queue
import shutil
import threading
from collections.abc import Callable
from functools import partial

import click

from llm_server.backends.hosted import transport_for
from llm_server.backends.recognise import adapter_for
from llm_server.cli.private_redis import find_server
from llm_server.queue.connection import check_server
from llm_server.settings.commands import program_of
from llm_server.settings.model import Backend, Settings
from llm_server.settings.values import without_credentials
from llm_server.workers.served_backend import BACKEND_FAULTS, describe_fault

SECONDS_EACH = 6


def probe_all(settings: Settings) -> bool:
    """Prints a line for each, and returns whether all of them work."""
    probes: dict[str, Callable[[], str]] = {}
    for url in (settings.redis_url, settings.records_url):
        name = f"Redis at {without_credentials(url)}" if url else "The private Redis"
        probes[name] = partial(_try_redis, url) if url else find_server
    probes |= {backend.label: partial(_try_backend, backend) for backend in settings.cluster}
    results = {name: _start(probe) for name, probe in probes.items()}
    all_work = True
    for name, result in results.items():
        try:
            works, text = result.get(timeout=SECONDS_EACH)
        except queue.Empty:
            works, text = False, f"no answer in {SECONDS_EACH} s"
        click.echo(f"{'ok    ' if works else 'FAILED'} {name}: {text}")
        all_work &= works
    return all_work


def _start(probe: Callable[[], str]) -> "queue.SimpleQueue[tuple[bool, str]]":
    result: queue.SimpleQueue[tuple[bool, str]] = queue.SimpleQueue()

    def run() -> None:
        try:
            result.put((True, probe()))
        except Exception as error:
            result.put((False, describe_fault(error)))

    threading.Thread(target=run, daemon=True).start()  # a daemon thread, since a hung backend never lets it end
    return result


def _try_redis(url: str) -> str:
    return f"version {check_server(url)}"


def _try_backend(backend: Backend) -> str:
    if backend.start:  # it is not started for this, and may be on another machine
        program = program_of(backend.start)
        if not (backend.runs_on or "/" in program or shutil.which(program)):
            raise FileNotFoundError(f"its start command, {program!r}, is not on PATH")
        return f"started on demand, models: {', '.join(map(ascii, backend.models or ()))}"
    adapter = adapter_for(backend, transport_for(backend))
    found = adapter.describe()
    slots = backend.concurrent_gens or found.slots or f"a guess of {found.guessed_slots}"
    with contextlib.suppress(*BACKEND_FAULTS):
        slots = "self-adjusting" if not backend.concurrent_gens and adapter.load() else slots
    return f"{found.engine}, {slots} slots, models: {', '.join(map(ascii, backend.models or found.contexts))}"

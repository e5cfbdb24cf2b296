"""`check --probe`: tries everything that the config names."""

import contextlib
import itertools
import os
import queue
import shutil
import threading
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import click

from llm_server.backends.base import Description
from llm_server.backends.hosted import transport_for
from llm_server.backends.recognise import adapter_for, refuse_own_front
from llm_server.cli.output import warn
from llm_server.cli.private_redis import find_server
from llm_server.cli.records import open_queue
from llm_server.queue import cluster
from llm_server.queue.connection import check_server
from llm_server.settings.daemon_names import DaemonName
from llm_server.settings.model import Backend, Oidc, Settings, SignOn
from llm_server.settings.values import program_of, without_credentials
from llm_server.workers.faults import BACKEND_FAULTS, describe_fault

SECONDS_EACH = 6


def probe_all(settings: Settings, folder: Path, daemon: DaemonName) -> tuple[bool, list[str]]:
    """Prints a line for each. Returns whether all of them work, and the cluster's models if all are known."""
    probes: dict[str, Callable[[], str]] = {}
    described: dict[str, Description] = {}
    for url in (settings.redis_url, settings.records_url):
        name = f"Redis at {without_credentials(url)}" if url else "The private Redis"
        probes[name] = partial(_try_redis, url) if url else find_server
    if settings.sign_on and settings.sign_on.oidc:
        probes["The sign-on provider"] = partial(_try_provider, settings.sign_on.oidc, settings.sign_on)
    for backend in settings.cluster:
        if not daemon.may_serve(backend):  # its address and its commands are another machine's
            click.echo(f"skip   {backend.label}: probe it on {backend.runs_on}")
        elif backend.start:
            probes[backend.label] = partial(_find_commands, backend, folder)
        else:
            probes[backend.label] = partial(_try_backend, backend, settings, described)
    results = {name: _start(probe) for name, probe in probes.items()}
    all_work = True
    for name, result in results.items():
        try:
            works, text = result.get(timeout=SECONDS_EACH)
        except queue.Empty:
            works, text = False, f"no answer in {SECONDS_EACH} s"
        click.echo(f"{'ok    ' if works else 'FAILED'} {name}: {text}")
        all_work &= works
    models: list[Collection[str]] = []
    for backend in settings.cluster:
        found = described.get(backend.id, Description("", {}))
        warn(found.warnings_about(backend))
        models.append(backend.models or found.contexts)
    return all_work, list(itertools.chain(*models)) if all(models) else []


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


def _try_provider(oidc: Oidc, sign_on: SignOn) -> str:
    from llm_server.accounts.identity import group_rules
    from llm_server.api.sign_on.signing_in import NEEDS_EXTRA, SigningIn

    if (provider := SigningIn().provider_for(oidc)) is None:
        raise ModuleNotFoundError(NEEDS_EXTRA)
    return provider.describe(wants_groups=bool(group_rules(sign_on)))


def _find_commands(backend: Backend, folder: Path) -> str:
    """An engine is not started for a probe, so this only finds the programs of `start` and `stop`."""
    for setting, command in (("start", backend.start), ("stop", backend.stop)):
        if command and (fault := _fault_of(program_of(command), folder)):
            raise FileNotFoundError(f"its {setting} command, {fault}")
    return f"started on demand, models: {', '.join(map(ascii, backend.models or ()))}"


def _fault_of(program: str, folder: Path) -> str | None:
    if "/" not in program:
        return None if shutil.which(program) else f"{program!r}, is not on PATH"
    path = folder / program
    if not path.is_file():
        return f"{path}, does not exist. Commands run in the config file's folder"
    return None if os.access(path, os.X_OK) else f"{path}, is not executable. Run chmod +x on it"


def _own_epoch(settings: Settings) -> str | None:
    with contextlib.suppress(click.ClickException), open_queue(settings) as own:
        return cluster.epoch(own)
    return None


def _try_backend(backend: Backend, settings: Settings, described: dict[str, Description]) -> str:
    adapter = adapter_for(backend, transport_for(backend))
    found = described[backend.id] = adapter.describe()
    refuse_own_front(adapter.transport, partial(_own_epoch, settings))
    slots = backend.concurrent_gens or found.slots or f"a guess of {found.guessed_slots}"
    with contextlib.suppress(*BACKEND_FAULTS):
        slots = "self-adjusting" if not backend.concurrent_gens and adapter.load() else slots
    models = ", ".join(map(ascii, backend.models or found.contexts))
    caches = "; it cannot keep people's caches apart" if settings.separate_caches and not adapter.salts_cache else ""
    return f"{found.engine}, {slots} slots, models: {models}{caches}"

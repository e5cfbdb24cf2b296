"""Commands for the config file."""

import difflib
import functools
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

import click

from llm_server.cli.common import config_option, load_or_exit
from llm_server.cli.output import warn
from llm_server.protocol.chat_template import ChatTemplate
from llm_server.runtime.shipped import shipped
from llm_server.settings.daemon_names import NAME_VARIABLE, DaemonName
from llm_server.settings.loading import DEFAULT_PATH, Source, advice_on_lookalike
from llm_server.settings.memory import KeyMemory, ways_on
from llm_server.settings.model import Settings
from llm_server.settings.warnings import ConfigWarning, groups_from_elsewhere, unused_aliases, warnings_about_settings

STARTER = """\
# A saved change applies within 2 s. This finds mistakes: {check}
# Every setting: {settings}
# The manual: {manual}

listen: 127.0.0.1:8400                  # 0.0.0.0:8400 serves other machines, which need a key

cluster:
  - backend_url: http://127.0.0.1:8000  # vLLM, llama.cpp, SGLang, TGI, Ollama or FastChat
    # concurrent_gens: 8                # default: what the engine reports

limits:
  simultaneous_requests_per_ip: 32      # running; further requests wait
  queued_requests_per_ip: 2048          # waiting; further requests get 429
  requests_per_minute: 3000

# Once any key exists, requests need one. List keys here, or run: {add_key}
keys:
  # - name: alice
  #   key: ${{ALICE_KEY}}
  #   priority: 10
"""


@click.command()
@click.option("--config", type=click.Path(dir_okay=False, path_type=Path), help=f"Where. Default: {DEFAULT_PATH}.")
def init(config: Path | None) -> None:
    """Write a starter config file."""
    path = Source.find(config).path or DEFAULT_PATH.absolute()
    command = Source(path).command
    if os.path.lexists(path):
        raise click.ClickException(f"{path} exists already. Edit it, or name another file with --config.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600, exist_ok=False)  # it is likely to hold keys
        starter = STARTER.format(
            settings=shipped("docs/reference/settings.md"),
            manual=shipped("docs/README.md"),
            check=command("check"),
            add_key=command("keys add NAME"),
        )
        path.write_text(starter, "utf-8")
    except OSError as error:
        raise click.ClickException(f"Cannot write {path}: {error.strerror}. Name another file with --config.") from None
    click.echo(f"Wrote {path}. Put your engine's address in it, then run `{command('serve')}`.")


@click.command()
@config_option
@click.option("--probe", is_flag=True, help="Also try Redis and each backend.")
def check(config: Path | None, probe: bool) -> None:
    """Check the config file. Without --probe it needs no backend, and Redis only for managed groups."""
    source = Source.find(config)
    if source.path is None:
        problem = f"There is no config file to check: {DEFAULT_PATH.absolute()} does not exist."
        raise click.ClickException(f"{problem} {advice_on_lookalike() or 'Name another with --config.'}")
    settings = load_or_exit(source)
    document = functools.cache(lambda: source.document(source.read()))  # only to give a problem its line
    for index, backend in enumerate(settings.cluster):
        if backend.chat_template is not None:
            try:
                ChatTemplate(backend.chat_template)
            except ValueError as error:
                problem = document().problem(("cluster", index, "chat_template"), str(error))
                raise click.ClickException(problem) from None
    if mistakes := [document().problem(*warning) for warning in _missing_groups(source, settings)]:
        raise click.ClickException("\n".join(mistakes[:10]))
    click.echo(f"{source.path} is valid. Backends: {len(settings.cluster)}. Keys: {len(settings.keys)}.")
    if reason := KeyMemory(source, settings.data_dir).why_closed(settings):
        click.echo(f"Clients need a managed key, since {reason}. {ways_on(source)}")
    daemon = DaemonName(os.environ.get(NAME_VARIABLE))
    warn(daemon.why_not(backend) for backend in settings.cluster if not daemon.may_serve(backend))
    all_work, live_models = True, list[str]()
    if probe:
        from llm_server.cli.probe import probe_all

        all_work, live_models = probe_all(settings, source.folder, daemon)
    warn(document().problem(*warning) for warning in warnings_about_settings(settings, live_models))
    if unused := next(unused_aliases(settings, live_models), None):
        raise click.ClickException(document().problem(*unused))
    if not all_work:
        raise SystemExit(1)


def _missing_groups(source: Source, settings: Settings) -> Iterator[ConfigWarning]:
    if not (named := groups_from_elsewhere(settings)):
        return
    try:
        known = {group.name for group in settings.groups} | _managed_groups(source, settings)
    except click.ClickException as error:
        place, name = next(iter(named.items()))
        yield ConfigWarning(
            place, f"This file has no group {name!r}, and the managed ones cannot be read. {error.message}"
        )
        return
    for place, name in named.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            adding = f"Add it under `groups`, or run `{source.command(f'groups add {shlex.quote(name)}')}`."
            yield ConfigWarning(
                place, f"No group is named {name!r}. {f'Did you mean {close[0]!r}?' if close else adding}"
            )


def _managed_groups(source: Source, settings: Settings) -> set[str]:
    from llm_server.accounts.records import location
    from llm_server.accounts.records.keys_and_bans import read_keys_and_bans
    from llm_server.cli.records import open_records  # most files are checked without Redis's library

    if location.should_use_private(settings, False) and not location.holds_private_records(settings.data_dir):
        return set()  # opening the records would make them
    with open_records(source.path) as (store, _):
        return set(read_keys_and_bans(store).groups)

"""The admin's commands for the cluster's members: `drain`, `resume` and `join-tokens`."""

import time
from pathlib import Path

import click

from llm_server.accounts.records.audit import local_actor
from llm_server.accounts.records.join_tokens import JoinTokens
from llm_server.accounts.records.keys_and_bans import change_keys_and_bans, drain_edits
from llm_server.cli.changes import changing_records
from llm_server.cli.common import config_option, load_or_exit
from llm_server.cli.output import json_option, print_json, print_table
from llm_server.cli.records import open_queue, open_records
from llm_server.queue import cluster
from llm_server.queue.reader import ReadOnlyClient
from llm_server.runtime.logs import printable
from llm_server.scheduler.backends import BackendState
from llm_server.settings.loading import Source

SECONDS_BETWEEN_LOOKS = 0.2


@click.command()
@click.argument("name")
@click.option("--wait", is_flag=True, help="Return only once its requests have ended.")
@config_option
def drain(name: str, wait: bool, config: Path | None) -> None:
    """Give a backend no new requests, until `resume`. NAME is as `status` shows it."""
    with open_queue(load_or_exit(Source.find(config))) as queue:
        backend = _switch(queue, name, config, drained=True)
        while wait and any(each.busy for each in cluster.snapshot(queue).backends if each.id == backend.id):
            time.sleep(SECONDS_BETWEEN_LOOKS)
    running = f" Requests still running: {backend.busy}." if backend.busy and not wait else ""
    click.echo(printable(f"{backend.name} is drained.{running}"))


@click.command()
@click.argument("name")
@config_option
def resume(name: str, config: Path | None) -> None:
    """Give a drained backend requests again."""
    with open_queue(load_or_exit(Source.find(config))) as queue:
        click.echo(printable(f"{_switch(queue, name, config, drained=False).name} is resumed."))


def _switch(queue: ReadOnlyClient, name: str, config: Path | None, drained: bool) -> BackendState:
    backend = cluster.find_backend(queue, name)
    with changing_records(config) as (store, _):
        change_keys_and_bans(
            store, local_actor(), lambda stored: drain_edits(stored, backend.id, drained, backend.name)
        )
        cluster.set_drained(queue, backend.id, drained)
    return backend


@click.group("join-tokens")
def join_tokens() -> None:
    """Make, list and revoke the tokens with which engines join. A token's holder sees the prompts for its models."""


@join_tokens.command()
@click.argument("name")
@click.option("--models", multiple=True, required=True, metavar="A,B", help="What its workers may serve; globs work.")
@click.option("--max-workers", type=int, help="Joined at once. Default: 64.")
@json_option
@config_option
def add(name: str, models: tuple[str, ...], max_workers: int | None, as_json: bool, config: Path | None) -> None:
    """Make a token, and show it this once."""
    terms = {"models": [model.strip() for listed in models for model in listed.split(",")], "max_workers": max_workers}
    with changing_records(config) as (store, settings):
        made = JoinTokens(store, settings, local_actor()).add(name, terms)
        if as_json:
            print_json(made)
        else:
            click.echo(made["token"])
        click.echo("Copy it now: only its hash is stored. `join` reads it from LLM_SERVER_JOIN_TOKEN.", err=True)


@join_tokens.command("list")
@json_option
@config_option
def list_tokens(as_json: bool, config: Path | None) -> None:
    """List the tokens in force, the config file's too."""
    with open_records(config) as (store, settings):
        listed = JoinTokens(store, settings, local_actor()).listed()
    if as_json:
        print_json({"join_tokens": listed})
    elif listed:
        fields = ("name", "models", "max_workers", "source", "hint")
        print_table(
            ("name", "models", "max workers", "source", "ends in"), [[*map(each.get, fields)] for each in listed]
        )
    else:
        command = Source.find(config).command("join-tokens add NAME --models A,B")
        click.echo(f"There are no join tokens. Make one with `{command}`.")


@join_tokens.command()
@click.argument("name")
@config_option
def revoke(name: str, config: Path | None) -> None:
    """Revoke a token. Its workers are disconnected at once, and their replies go on elsewhere."""
    with changing_records(config) as (store, settings):
        JoinTokens(store, settings, local_actor()).revoke(name)
    click.echo(f"Revoked {name}.")

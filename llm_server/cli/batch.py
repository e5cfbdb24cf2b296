"""`llm-server batch`: runs a file of requests on a running server."""

import contextlib
import functools
import json
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

import click

from llm_server.cli.batch_client import BatchClient, patiently
from llm_server.cli.common import config_option, load_or_exit
from llm_server.cli.greeting import local_address
from llm_server.cli.output import json_option, print_json, print_table, warn
from llm_server.protocol.jsonio import Json
from llm_server.runtime.files import replacing
from llm_server.runtime.logs import printable
from llm_server.settings import values
from llm_server.settings.loading import Source
from llm_server.tasks.records import ENDINGS

POLL_SECONDS = 0.5
_LONGEST_FIRST_LINE = 2**26

output_option = click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="Where the results go."
)
force_option = click.option("--force", is_flag=True, help="Replace the output if it exists.")


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    @click.option("--url", envvar="LLM_SERVER_URL", help="The server. Default: $LLM_SERVER_URL, else the config's.")
    @click.option("--key", envvar="LLM_SERVER_KEY", help="Your API key. Default: $LLM_SERVER_KEY.")
    @config_option
    @functools.wraps(command)
    def connected(url: str | None, key: str | None, config: Path | None, **others: Any) -> None:
        if url is None:
            url = local_address(load_or_exit(Source.find(config)))
        try:
            client = BatchClient(values.backend_url(url.strip()), values.secret(key.strip()) if key else None)
        except ValueError as error:
            raise click.UsageError(f"Check --url and --key: {error}.") from None
        command(client, **others)

    return connected


@click.group()
def batch() -> None:
    """Run many requests from a JSONL file, in the slots that nobody else wants."""


@batch.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@output_option
@force_option
@click.option("--endpoint", help="Default: the first line's url, else /v1/chat/completions.")
@click.option("--window", default="24h", show_default=True, help="How long it may take, up to 7d.")
@with_client
def run(client: BatchClient, file: Path, output: Path, force: bool, endpoint: str | None, window: str) -> None:
    """Upload FILE, run it, and save one result for each of its lines.

    Ctrl-C leaves the batch running. Exits with 1 unless every line was answered.
    """
    if not file.is_file():
        raise click.ClickException(f"{file} is not a plain file. Save the requests to one first.")
    with _writing(output, force) as target:
        asked = {"endpoint": endpoint or _first_url(file), "completion_window": window}
        file_id = client.upload(file)["id"]
        try:
            created = client.json("POST", "/batches", json={**asked, "input_file_id": file_id})
        except click.ClickException:
            _delete(client, file_id)
            raise
        click.echo(f"Started {created['id']}.", err=True)
        ended = _follow(client, created, output, target)
    _delete(client, file_id)
    _conclude(ended, output)


@batch.command()
@click.argument("batch_id")
@output_option
@force_option
@with_client
def attach(client: BatchClient, batch_id: str, output: Path, force: bool) -> None:
    """Follow a batch that was started earlier, and save its results."""
    with _writing(output, force) as target:
        ended = _follow(client, client.json("GET", _path_of(batch_id)), output, target)
    _conclude(ended, output)


@batch.command()
@click.argument("batch_id")
@with_client
def cancel(client: BatchClient, batch_id: str) -> None:
    """Stop a batch. `attach` then saves the lines that were finished."""
    click.echo(f"{batch_id} is {client.json('POST', _path_of(batch_id) + '/cancel')['status']}.")


@batch.command("list")
@json_option
@with_client
def list_batches(client: BatchClient, as_json: bool) -> None:
    """Show your newest 100 batches."""
    batches = client.json("GET", "/batches?limit=100")["data"]
    if as_json:
        print_json(batches)
        return
    counts = ("completed", "failed", "total")
    rows = [(b["id"], b["status"], b["model"], *(b["request_counts"][name] for name in counts)) for b in batches]
    print_table(("id", "status", "model", *counts), rows)
    warn(f"{b['id']} is held: {printable(b['hold_reason'])}" for b in batches if b.get("hold_reason"))


def _path_of(batch_id: str) -> str:
    return f"/batches/{quote(batch_id, safe='', errors='replace')}"


def _delete(client: BatchClient, file_id: str) -> None:
    with contextlib.suppress(click.ClickException):  # then it expires
        client.json("DELETE", f"/files/{file_id}")


def _first_url(file: Path) -> str:
    """The endpoint that the first line names. If that line cannot be read, the server will say why."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError), file.open(encoding="utf-8-sig") as text:
        while (line := text.readline(_LONGEST_FIRST_LINE)).isspace():
            pass
        return str(json.loads(line, strict=False)["url"])
    return "/v1/chat/completions"


@contextlib.contextmanager
def _writing(output: Path, force: bool) -> Iterator[BinaryIO]:
    """The output file. It is opened before the work begins, and gets its name only once it is whole."""
    if output.exists() and not (force and output.is_file()):
        raise click.ClickException(f"{output} exists. Choose another name, or add --force to replace a plain file.")
    try:
        with replacing(output, 0o666) as target:
            yield target
    except OSError as error:
        raise click.ClickException(f"Cannot write {output}: {error.strerror}.") from None


def _follow(client: BatchClient, state: Json, output: Path, target: BinaryIO) -> Json:
    """Shows progress until the batch has ended, and then writes its answers, followed by its errors."""
    try:
        state = _wait(client, state)
        for file_id in filter(None, (state["output_file_id"], state["error_file_id"])):
            patiently(functools.partial(client.download, file_id, target))
    except KeyboardInterrupt:
        click.echo(f"\nThe batch goes on. To follow it: {_attach_command(state['id'], output)}", err=True)
        raise SystemExit(130) from None
    if state["status"] == "failed":
        _delete(client, state["input_file_id"])
        raise click.ClickException(
            "\n".join(["The file was refused.", *(e["message"] for e in state["errors"]["data"])])
        )
    return state


def _attach_command(batch_id: str, output: Path) -> str:
    """It finds the server as this command did. A key is not shown, since terminals get logged."""
    context = click.get_current_context()
    words = ["llm-server", "batch", "attach", batch_id, "-o", str(output)]
    for name in ("url", "config", "key"):
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            words += [f"--{name}", "KEY" if name == "key" else values.without_credentials(str(context.params[name]))]
    return shlex.join(words + ["--force"] * context.params["force"])


def _wait(client: BatchClient, state: Json) -> Json:
    def later() -> Json:
        time.sleep(POLL_SECONDS)
        return patiently(lambda: client.json("GET", _path_of(state["id"])))

    while not state["request_counts"]["total"] and state["status"] not in ENDINGS:
        state = later()
    if state["status"] in ENDINGS:
        return state
    total, reason = state["request_counts"]["total"], None
    with click.progressbar(length=total, label="Running", show_pos=True, file=sys.stderr) as bar:
        while True:
            bar.update(state["request_counts"]["completed"] + state["request_counts"]["failed"] - bar.pos)
            if state.get("hold_reason") not in (None, reason):
                click.echo(f"\nHeld: {(reason := state['hold_reason'])}", err=True)
            if state["status"] in ENDINGS:
                return state
            state = later()


def _conclude(state: Json, output: Path) -> None:
    counts = state["request_counts"]
    summary = f"{counts['completed']:,} answered and {counts['failed']:,} not"
    click.echo(f"{state['status'].capitalize()}: {summary}. The results are in {output}.", err=True)
    if counts["failed"]:
        raise SystemExit(1)

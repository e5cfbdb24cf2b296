"""`status`: the cluster at a glance. It reads the queue's Redis, so it works while the fronts do not."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from llm_server.accounts.records import listings
from llm_server.api.admin.overview import add_names, overview
from llm_server.cli.common import config_option, load_or_exit
from llm_server.cli.output import table_lines
from llm_server.cli.records import open_queue, open_records
from llm_server.protocol.jsonio import Json
from llm_server.runtime.logs import printable
from llm_server.settings.loading import Source

_ABLE_TO_SERVE = ("up", "stopped", "loading", "stopping", "asleep")


@click.command()
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print everything that the admin page shows, as JSON.")
def status(config: Path | None, as_json: bool) -> None:
    """Show backends, slots, the queue and top clients.

    Exits with 1 if no front is running, or no backend is available.
    """
    with open_queue(load_or_exit(Source.find(config))) as queue:
        state = overview(queue)
    add_names(state, lambda user_ids: _names_of(user_ids, config))
    click.echo(json.dumps(state, indent=2) if as_json else "\n".join(map(printable, _lines(state))))
    if not state["fronts"] or not any(backend["state"] in _ABLE_TO_SERVE for backend in state["backends"]):
        raise SystemExit(1)


def _names_of(user_ids: list[str], config: Path | None) -> dict[str, str]:
    with contextlib.suppress(click.ClickException), open_records(config) as (store, _):
        return listings.names_of(store, None, user_ids)
    return {}


def _lines(state: Json) -> Iterator[str]:
    backends = state["backends"]
    hour = sum((Counter(minute["requests"]) for minute in state["minutes"]), Counter[str]())
    yield f"Processes  {_count(state['fronts'], 'front')}, {_count(state['daemons'], 'daemon')}"
    yield (
        f"Now        {sum(backend['busy'] for backend in backends)} running, {state['queue']['waiting']} waiting, "
        f"{state['tokens_per_second']:g} tokens/s"
    )
    if reasons := state["queue"]["reasons"]:
        yield f"Waiting    {', '.join(f'{count} {reason}' for reason, count in Counter(reasons).most_common())}"
    yield f"Last hour  {', '.join(f'{count} {result}' for result, count in hour.items()) or 'no requests'}"
    for problem in state["config_problems"]:
        yield from (f"Config     {line}" for line in problem.splitlines())
    yield from (f"Records    {problem}" for problem in state["records_problems"])
    yield from _table(
        ("BACKEND", "STATE", "SLOTS", "MODELS", "HOLDER", "LAST ERROR"),
        [
            (
                *(b["name"], b["state"], f"{b['busy']}/{b['slots']}"),
                *(cell or "-" for cell in (", ".join(b["models"]), b["holder"], b["last_error"])),
            )
            for b in backends
        ],
    )
    yield from _on_demand([(backend["name"], load) for backend in backends for load in backend["on_demand"]])
    yield from _table(
        ("MODEL", "WAITING", "ESTIMATED WAIT"),
        [(model["name"], model["waiting"], _wait(model)) for model in state["models"]],
    )
    yield from _table(
        ("CLIENT, LAST HOUR", "REQUESTS", "TOKENS"),
        [(c["name"] or c["client"], c["requests"], c["tokens"]) for c in state["top_clients"]],
    )


def _wait(model: Json) -> str:
    if model["estimated_wait"] is None:
        return "workers away" if model["away"] else "no backend"
    return f"{model['estimated_wait']:g} s"


def _on_demand(loads: Sequence[tuple[str, Json]]) -> Iterator[str]:
    def seconds(value: float | None) -> str:
        return "-" if value is None else f"{value:g} s"

    yield from _table(
        ("ON DEMAND", "MODEL", "STATE", "READY IN", "LAST LOAD"),
        [
            (name, t["model"] or "all", t["state"], seconds(t["ready_in"]), seconds(t["load_seconds"]))
            for name, t in loads
        ],
    )
    for name, load in loads:
        if load["error"]:
            yield from ("", f"{' on '.join(filter(None, (load['model'], name)))} failed: {load['error']}")
            yield from (f"  {line}" for line in load["last_lines"])


def _table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    if rows:
        yield ""
        yield from table_lines(heading, rows)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"

"""`plan`: what limits the site, and what an engine more or fewer would change."""

import gc
import os
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

import click

from llm_server.cli.common import config_option
from llm_server.cli.output import json_option, print_json, table_lines
from llm_server.cli.records import live_backends, open_records, reporting_mistakes
from llm_server.planner.history import read_records
from llm_server.planner.plan import make_plan
from llm_server.planner.words import CAUSE_NAMES, duration, engines
from llm_server.protocol.jsonio import Json
from llm_server.runtime.logs import printable
from llm_server.telemetry import history
from llm_server.telemetry.question import Question, read_question

LOWEST_PRIORITY = 19
BAR_WIDTH, TEXT_WIDTH = 30, 100


@click.command()
@config_option
@click.option(
    "--engines", metavar="N,N", help="The numbers of engines to try. Default: one fewer, as now and one more."
)
@click.option("--wait", metavar="SECONDS", help="The longest good wait for a first token. Default: 10.")
@click.option("--days", metavar="DAYS", help="How much of the history to replay. Default: 7.")
@click.option("--model", help="Plan for the engines that serve it. Default: those whose requests took longest.")
@json_option
def plan(config: Path | None, as_json: bool, **options: str | None) -> None:
    """Replay recent traffic, to see what limits the site and whether another engine would help.

    It runs at the lowest priority, and sends nothing to any engine.
    """
    os.nice(LOWEST_PRIORITY)
    with reporting_mistakes():
        question = read_question(options, "--")
    made = _plan_for(question, config)
    if as_json:
        print_json(made)
    else:
        click.echo("\n".join(map(printable, _lines(made))))


def _plan_for(question: Question, config: Path | None) -> Json:
    with open_records(config) as (store, settings):
        requests = read_records(history.read(store, time.time() - question.days * 86400))
    gc.freeze()  # or each collection during the replays would walk the whole history
    return make_plan(requests, live_backends(settings), settings, question)


def _lines(made: Json) -> Iterator[str]:
    for sentence in (*made["answer"], *(f"Note: {caveat}" for caveat in made["caveats"])):
        yield from (*textwrap.wrap(sentence, TEXT_WIDTH), "")
    if not made["scenarios"]:
        return
    since, until = (time.strftime("%Y-%m-%d %H:%M", time.localtime(made[end])) for end in ("since", "until"))
    yield from (f"From {since} to {until}:", "")
    cases = [("What happened", made["observed"]), *((engines(each["engines"]), each) for each in made["scenarios"])]
    cases += [("Twice the cache", made["twice_the_cache"])] if made["twice_the_cache"] else []
    longest = max(figures["mean_seconds"] for _, figures in cases)
    yield from table_lines(
        (", ".join(made["models"]), "requests", "in line", "95% within", "mean time", ""),
        [
            (
                name,
                figures["requests"],
                *(duration(figures[field]) for field in ("mean_wait_seconds", "p95_seconds", "mean_seconds")),
                _bar(figures["mean_seconds"], longest),
            )
            for name, figures in cases
        ],
    )
    hours = [(each, sum(each["lost_seconds"].values())) for each in made["hours"] if each["requests"]]
    worst = max(lost for _, lost in hours)
    yield ""
    yield from table_lines(
        (f"hour, {made['time_zone']}", "requests", "chiefly to", "time lost by each", ""),
        [
            (f"{each['hour']:02}:00", each["requests"], _chief(each), duration(lost), _bar(lost, worst))
            for each, lost in hours
        ],
    )


def _chief(hour: Json) -> str | None:
    seconds, cause = max((seconds, cause) for cause, seconds in hour["lost_seconds"].items())
    return CAUSE_NAMES[cause] if seconds else None


def _bar(value: float, largest: float) -> str:
    return "#" * round(BAR_WIDTH * value / largest) if largest else ""

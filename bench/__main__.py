"""The command line."""

import asyncio
import gc
import os
import platform
import resource
import signal
import sys
from contextlib import aclosing
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path

import click

from bench import chart, report
from bench.runner import Run, execute
from bench.targets import TARGETS
from bench.targets.base import Unavailable
from bench.traces import read_trace
from bench.workloads import WORKLOADS
from bench.workloads.routing import TRACE_REQUESTS
from tests.support.installs import REPOSITORY
from tests.support.real_engines import llama_server

PAGE, CHART = REPOSITORY / "docs/performance.md", REPOSITORY / "docs/performance.svg"
WORKLOAD_NAMES = [workload.name for workload in WORKLOADS]


@click.command(epilog=f"Workloads: {', '.join(WORKLOAD_NAMES)}.")
@click.argument("workloads", nargs=-1, type=click.Choice(WORKLOAD_NAMES), metavar="[WORKLOAD]...")
@click.option(
    "-t",
    "--target",
    "targets",
    multiple=True,
    type=click.Choice([target.name for target in TARGETS]),
    help="Measure only this target. May be repeated.",
)
@click.option("-r", "--repeats", type=click.IntRange(min=1), help="Runs of each workload. Default: 3, long ones fewer.")
@click.option("--write", is_flag=True, help="Replace these workloads' tables and charts in docs/performance.md.")
@click.option(
    "--trace",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="For the workload `trace`: Mooncake's .jsonl or Azure's .csv.",
)
@click.option("--trace-start", default=6000, type=click.IntRange(min=0), help="Its first request. Default: 6000.")
def main(workloads, targets, repeats, write, trace, trace_start):
    """Measure llm-server beside its peers, on loopback. Exits with 1 if it misses a figure that it must reach."""
    if sys.platform != "linux":
        raise click.ClickException("The benchmark needs Linux, which it asks for each process's CPU time and memory.")
    if "trace" in workloads and not trace:
        raise click.UsageError("The workload `trace` needs a file: --trace PATH. docs/performance.md names some.")
    try:
        arrivals = trace and read_trace(trace, trace_start, TRACE_REQUESTS)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    runs = plan(workloads, targets, repeats, arrivals)
    versions = install(runs)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.disable()  # the client's pauses would count as a target's latency
    sections = asyncio.run(measure(runs, versions))
    if capacity := report.capacity(runs):
        sections["capacity"] = capacity
        click.echo(capacity + "\n")
    if write:
        publish(runs, sections)
    misses = [f"MISSED in {run.workload.name}: {label}" for run in runs for label in report.missed(run)]
    click.echo("\n".join(misses) or "Nothing that was measured missed its figure.")
    sys.exit(bool(misses))


def plan(workload_names, target_names, repeats, arrivals=None):
    runs = []
    for listed in WORKLOADS:
        if listed.needs_trace and not arrivals:
            continue
        workload = replace(listed, measure=partial(listed.measure, arrivals=arrivals)) if listed.needs_trace else listed
        names = set(target_names) & {*workload.targets, *workload.on_request} if target_names else workload.targets
        if names and (workload.name in workload_names or not workload_names):
            runs.append(Run(workload, [t for t in TARGETS if t.name in names], repeats or workload.repeats))
    if not runs:
        raise click.UsageError("None of these workloads runs against these targets. Leave out --target.")
    return runs


def install(runs):
    """Get everything before measuring anything; return each target's version."""
    click.echo("Installing what is missing; the first time takes a few minutes.", err=True)
    try:
        versions = {target: target.install() for target in TARGETS if any(target in run.targets for run in runs)}
    except Unavailable as error:
        raise click.ClickException(f"{error} Or choose other targets with --target.") from None
    if any(run.workload.cluster and run.workload.cluster.kind == "llama-server" for run in runs):
        with llama_server():
            pass
    return versions


async def measure(runs, versions):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signal.raise_signal, signal.SIGINT)
    machine = (
        f"{date.today()}, {len(os.sched_getaffinity(0))} {platform.machine()} cores, Python {platform.python_version()}"
    )
    sections = {}
    async with aclosing(execute(runs)) as finished:
        async for run in finished:
            programs = dict.fromkeys(f"{t.title.partition(',')[0]} {versions[t]}" for t in run.targets if versions[t])
            sections[run.workload.name] = report.section(run, ", ".join([machine, *programs]))
            click.echo(sections[run.workload.name] + "\n")
    return sections


def publish(runs, sections):
    if panels := {run.workload.name: chart.panel(run) for run in runs if run.workload.charted}:
        CHART.write_text(chart.with_panels(CHART.read_text() if CHART.exists() else "", panels, WORKLOAD_NAMES))
        sections = sections | {"chart": f"![The main figures of the tables below, as bars]({CHART.name})"}
    PAGE.write_text(report.with_sections(PAGE.read_text(), sections, ["chart", *WORKLOAD_NAMES, "capacity"]))


if __name__ == "__main__":
    main(prog_name="./run bench")

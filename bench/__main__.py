"""The command line."""

import asyncio
import gc
import os
import resource
import signal
import sys
from contextlib import aclosing
from datetime import date
from pathlib import Path

import click

from bench import page, report
from bench.runner import Run, execute
from bench.targets import TARGETS
from bench.targets.base import Unavailable
from bench.workloads import WORKLOADS

WORKLOAD_NAMES = [workload.name for workload in WORKLOADS]
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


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
@click.option("-r", "--repeats", type=click.IntRange(min=1), help="Runs of each workload. Default: 3, for some fewer.")
@click.option("--write", is_flag=True, help="Replace the tables that docs/performance.md has of these workloads.")
@click.option("--trace", type=FILE, help="For the workload `trace`: Mooncake's .jsonl or Azure's .csv.")
@click.option("--trace-start", default=6000, type=click.IntRange(min=0), help="Its first request. Default: 6000.")
@click.option("--azure", type=FILE, nargs=2, metavar="CONV CODE", help="For `mixed-day`: Azure's two .csv files.")
@click.option("--sessions", type=FILE, help="For the workloads `agents*`: recorded sessions, as .csv.")
@click.option(
    "--scale", default=1.0, type=click.FloatRange(0.01, 1), help="For `bounds` and `changes`: a smaller load."
)
@click.option("--minutes", type=click.FloatRange(min=1), help="For `soak`: how long it runs, such as 60.")
def main(workloads, targets, repeats, write, **options):
    """Measure llm-server beside its peers, on loopback. Exits with 1 if it misses a figure that it must reach."""
    if sys.platform != "linux":
        raise click.ClickException("The benchmark needs Linux, which it asks for each process's CPU time and memory.")
    click.echo("Installing what is missing; the first time takes a few minutes.", err=True)
    runs = plan(workloads, targets, repeats, options)
    versions = install(runs)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.disable()  # the client's pauses would count as a target's latency
    try:
        asyncio.run(measure(runs, versions, write))
    except asyncio.CancelledError:
        raise click.Abort from None
    misses = [f"MISSED in {run.workload.name}: {label}" for run in runs for label in report.missed(run)]
    click.echo("\n".join(misses) or "Nothing that was measured missed its figure.")
    sys.exit(bool(misses))


def plan(workload_names, target_names, repeats, options):
    runs = []
    for workload in (each for each in WORKLOADS if each.name in workload_names or not workload_names):
        if workload.needs and not options[workload.needs]:
            lack = f"The workload `{workload.name}` needs --{workload.needs}. bench/README.md says more."
            if workload_names:
                raise click.UsageError(lack)
            click.echo(f"{lack} It is left out.", err=True)
        elif names := {*target_names} & workload.possible_targets if target_names else workload.targets:
            try:
                inputs = workload.prepare(options)
            except ValueError as error:
                raise click.ClickException(str(error)) from None
            runs.append(Run(workload, [t for t in TARGETS if t.name in names], repeats or workload.repeats, inputs))
    if not runs:
        raise click.UsageError("None of these workloads runs against these targets. Leave out --target.")
    return runs


def install(runs):
    """Get every target before measuring anything; return their versions."""
    try:
        return {target: target.install() for target in TARGETS if any(target in run.targets for run in runs)}
    except Unavailable as error:
        raise click.ClickException(f"{error} Or choose other targets with --target.") from None


async def measure(runs, versions, write):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    async with aclosing(execute(runs)) as finished:
        async for run in finished:
            programs = ", ".join(dict.fromkeys(versions[target] for target in run.targets if versions[target]))
            conditions = f"{date.today()}, {len(os.sched_getaffinity(0))} cores, {programs}".rstrip(", ")
            section = report.section(run, conditions)
            click.echo(f"{section}\n\n{report.verdicts(run)}\n")
            if write:
                page.publish(run, section)


if __name__ == "__main__":
    main(prog_name="./run bench")

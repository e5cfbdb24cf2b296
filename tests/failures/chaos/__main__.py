import tempfile
from pathlib import Path

import click

from tests.failures.chaos.run import run


@click.command()
@click.option("--requests", default=20_000, show_default=True, help="Accepted requests, at least.")
@click.option("--faults", default=100, type=click.IntRange(1), show_default=True, help="Faults, at least.")
@click.option("--seed", default=1, show_default=True)
@click.option("--lease", default=3.0, show_default=True, help="timeouts.lease, in seconds.")
def main(requests, faults, seed, lease):
    """Run a cluster under load and random faults. Exits with 1 if an invariant or a target is missed."""
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    click.echo(f"The logs are in {folder}")
    report = run(folder, seed, lease, faults, requests, say=click.echo)
    click.echo(f"\n{sum(report.faults.values())} faults in {report.seconds:.0f} s: {report.faults}")
    click.echo(f"Requests: {dict(report.replies)}\nWhole: {report.share_whole:.3%}\nErrors: {report.errors}")
    click.echo(f"Batches, and stored and background responses: {report.lasting}")
    click.echo(f"Paused: {report.paused}. Sent to the hosted API: {report.overflowed}")
    click.echo(f"Whole replies by feature: {dict(report.whole_by_feature)}")
    click.echo(f"MB at a quarter: {report.early_megabytes}; at the end: {report.megabytes[-1]}")
    click.echo(f"Keys left in Redis: {report.keys_left}")
    click.echo("\n".join(report.shortfalls()) or "Every check passed.")
    raise SystemExit(bool(report.shortfalls()))


main()

"""Commands for the config file."""

import functools
import os
from pathlib import Path

import click

from llm_server.cli.common import config_option, load_or_exit
from llm_server.cli.output import warn
from llm_server.protocol.chat_template import ChatTemplate
from llm_server.settings.daemon_names import NAME_VARIABLE, DaemonName
from llm_server.settings.doubts import doubts_about_settings
from llm_server.settings.loading import DEFAULT_PATH, Source, advice_on_lookalike
from llm_server.shipped import shipped

STARTER = """\
# A saved change applies within 2 s. `llm-server check` finds mistakes.
# Every setting: {example}
# The manual: {manual}

listen: 127.0.0.1:8400                  # 0.0.0.0:8400 serves other machines; add a key first

cluster:
  - backend_url: http://127.0.0.1:8000  # vLLM, llama.cpp, SGLang, TGI, Ollama or FastChat
    # concurrent_gens: 8                # default: what the engine reports

limits:
  simultaneous_requests_per_ip: 32      # running; further requests wait
  queued_requests_per_ip: 2048          # waiting; further requests get 429
  requests_per_minute: 3000

# Once any key exists, here or from `llm-server keys add`, requests need one.
keys:
  # - name: alice
  #   key: ${{ALICE_KEY}}
  #   priority: 10
"""


@click.command()
@click.option("--config", type=click.Path(dir_okay=False, path_type=Path), help=f"Where. Default: {DEFAULT_PATH}.")
def init(config: Path | None) -> None:
    """Write a starter config file."""
    path = Source.find(config).path or DEFAULT_PATH
    if os.path.lexists(path):
        raise click.ClickException(f"{path} exists already. Edit it, or name another file with --config.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600, exist_ok=False)  # it is likely to hold keys
        starter = STARTER.format(example=shipped("config/config.example.yml"), manual=shipped("docs/README.md"))
        path.write_text(starter, "utf-8")
    except OSError as error:
        raise click.ClickException(f"Cannot write {path}: {error.strerror}. Name another file with --config.") from None
    click.echo(f"Wrote {path}. Put your engine's address in it, then run `llm-server serve`.")


@click.command()
@config_option
@click.option("--probe", is_flag=True, help="Also try Redis and each backend.")
def check(config: Path | None, probe: bool) -> None:
    """Check the config file. Without --probe it needs no Redis and no backend."""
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
    click.echo(f"{source.path} is valid. Backends: {len(settings.cluster)}. Keys: {len(settings.keys)}.")
    daemon = DaemonName(os.environ.get(NAME_VARIABLE))
    warn(daemon.why_not(backend) for backend in settings.cluster if not daemon.may_serve(backend))
    all_work, live_models = True, list[str]()
    if probe:
        from llm_server.cli.probe import probe_all

        all_work, live_models = probe_all(settings, source.folder, daemon)
    warn(document().problem(*doubt) for doubt in doubts_about_settings(settings, live_models))
    if not all_work:
        raise SystemExit(1)

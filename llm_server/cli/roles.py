"""The two roles. Their libraries are imported only after gevent has patched the standard ones."""

import gc
import logging
import os
import signal
from pathlib import Path
from typing import Any

import click
import gevent
from gevent import monkey

from llm_server.cli.common import INSTANCE_VARIABLE, config_option, follow_or_exit, listen_option, raise_open_file_limit
from llm_server.runtime import logs
from llm_server.settings.live import LiveSettings
from llm_server.settings.loading import Source

log = logging.getLogger(__name__)


def prepare(source: Source) -> LiveSettings:
    if not monkey.is_module_patched("socket"):
        monkey.patch_all()
    gevent.config.track_greenlet_tree = False
    raise_open_file_limit()
    settings = follow_or_exit(source)
    logs.configure(settings.current.log_format)
    os.environ.update(settings.environment())  # for gunicorn's workers, where they load the settings themselves
    return settings


@click.command()
@config_option
@listen_option
def web(config: Path | None, overrides: dict[str, str]) -> None:
    """Run a web front. Any number may share one Redis."""
    settings = prepare(Source.find(config).overridden(**overrides))

    from gunicorn.app.base import BaseApplication
    from gunicorn.arbiter import Arbiter

    from llm_server.app import create_app
    from llm_server.server.gunicorn_worker import gunicorn_options

    app, options = create_app(settings), gunicorn_options(settings.current)
    if options["worker_connections"] * options["workers"] <= settings.current.queue.max_requests:
        log.warning("The open-file limit allows fewer connections than queue.max_requests. Raise it (ulimit -Hn).")

    class Application(BaseApplication):  # type: ignore[misc]
        def load_config(self) -> None:
            for name, value in options.items():
                self.cfg.set(name, value)

        def load(self) -> Any:
            return app

    class Master(Arbiter):  # type: ignore[misc]
        def handle_hup(self) -> None:
            """Workers follow the file by themselves, so there is nothing to restart."""

    gc.freeze()  # the collector would otherwise unshare the pages that workers inherit
    Master(Application()).run()


@click.command()
@config_option
@click.option("--name", envvar="LLM_SERVER_NAME", show_envvar=True, help="For `runs_on`. Default: the host name.")
def daemon(config: Path | None, name: str | None) -> None:
    """Run a daemon, which calls the backends. Any number may share one Redis."""
    settings = prepare(Source.find(config))

    from llm_server.workers.daemon import Daemon

    process = Daemon(settings, os.environ.get(INSTANCE_VARIABLE), name)
    for number in (signal.SIGTERM, signal.SIGINT):
        gevent.signal_handler(number, process.stop)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # it follows the file by itself
    process.run()

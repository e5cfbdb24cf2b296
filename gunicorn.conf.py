"""Makes `gunicorn server:app` run as `llm-server web` does. LLM_SERVER_CONFIG names the config file."""

from typing import Any

from llm_server.cli.roles import prepare
from llm_server.settings.loading import Source

_settings = prepare(Source.find())  # gevent must patch before the imports below

from llm_server.server.gunicorn_worker import gunicorn_options  # noqa: E402

_options = gunicorn_options(_settings.current)
globals().update(_options)


def on_starting(server: Any) -> None:
    if server.cfg.worker_class_str != _options["worker_class"]:
        raise SystemExit("llm-server needs the gevent worker that gunicorn.conf.py names. Remove -k.")

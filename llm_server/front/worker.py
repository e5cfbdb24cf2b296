"""The names that copies of `gunicorn.conf.py` import from here."""

from llm_server.front.server.gunicorn_worker import FrontWorker, gunicorn_options

__all__ = ["FrontWorker", "gunicorn_options"]

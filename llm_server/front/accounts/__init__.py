"""Managed keys, quotas, bans and usage, as the front applies and serves them."""

from flask import Flask

from llm_server.front.accounts.admin_access import Guesses, prepare_admin_key
from llm_server.front.gateway import Gateway


def register(app: Flask) -> None:
    gateway: Gateway = app.extensions["gateway"]
    app.extensions["admin_guesses"] = Guesses()
    gateway.on_start.append(lambda: prepare_admin_key(gateway.settings.current))

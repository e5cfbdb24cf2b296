"""Managed keys, quotas, bans and usage, as the front applies and serves them."""

import gevent
from flask import Flask

from llm_server.front.accounts import cautions, routes
from llm_server.front.accounts.admin_access import Guesses, prepare_admin_key
from llm_server.front.accounts.keeper import Keeper
from llm_server.front.gateway import Gateway


def register(app: Flask) -> None:
    gateway: Gateway = app.extensions["gateway"]
    keeper = app.extensions["records"] = Keeper(gateway)
    app.extensions["admin_guesses"] = Guesses()
    app.register_blueprint(routes.own)
    app.register_blueprint(routes.admin)

    def start() -> None:
        prepare_admin_key(gateway.settings.current)
        keeper.start()
        gevent.spawn(cautions.caution_about_records, gateway, keeper)
        gevent.spawn(cautions.caution_about_queue, gateway)

    gateway.on_start.append(start)
    gateway.before_open.append(keeper.admit)
    gateway.on_outcome.append(keeper.count)
    gateway.on_stop.append(keeper.stop)

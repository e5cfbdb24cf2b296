"""Managed keys, quotas, bans and usage, as the front applies and serves them."""

import gevent
from flask import Flask

from llm_server.front.accounts import startup_warnings
from llm_server.front.accounts.records_sync import RecordsSync
from llm_server.front.admin import accounts
from llm_server.front.gateway import Gateway
from llm_server.front.http.guards import Guesses, prepare_admin_key


def register(app: Flask) -> None:
    gateway: Gateway = app.extensions["gateway"]
    records = app.extensions["records"] = RecordsSync(gateway)
    app.extensions["admin_guesses"] = Guesses()
    app.register_blueprint(accounts.own)
    app.register_blueprint(accounts.admin)

    def start() -> None:
        prepare_admin_key(gateway.settings.current)
        records.start()
        gevent.spawn(startup_warnings.warn_about_records, gateway, records)
        gevent.spawn(startup_warnings.warn_about_queue, gateway)

    gateway.on_start.append(start)
    gateway.before_open.append(records.admit)
    gateway.on_outcome.append(records.count)
    gateway.on_stop.append(records.stop)

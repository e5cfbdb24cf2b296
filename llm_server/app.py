"""Builds the Flask app."""

import itertools
import sys

from flask import Blueprint, Flask
from werkzeug.routing import Rule

from llm_server.api import health, openai, stats
from llm_server.api.admin import accounts, cluster, metrics, plan, requests
from llm_server.api.anthropic import routes as anthropic
from llm_server.api.fastchat import controller, worker_routes
from llm_server.api.ollama import models as ollama_models
from llm_server.api.ollama import routes as ollama
from llm_server.api.sign_on import account, signing_in
from llm_server.api.textgen import kobold, llama_cpp, token_counts, webui, webui_socket
from llm_server.gateway.core import Gateway
from llm_server.gateway.reporter import Reporter
from llm_server.join import routes as join
from llm_server.pages.routes import routes
from llm_server.server.errors import answer_errors_with, openai_error
from llm_server.server.front_app import FrontApp
from llm_server.settings.live import LiveSettings
from llm_server.tasks.batches import admin_routes as admin_batches
from llm_server.tasks.batches import routes as batches
from llm_server.tasks.batches.service import Batches
from llm_server.tasks.responses import routes as responses
from llm_server.tasks.responses.service import StoredResponses
from llm_server.tasks.service import Tasks


def dialect_blueprints() -> tuple[Blueprint, ...]:
    return (
        openai.routes,
        responses.routes,
        anthropic.routes,
        webui.routes,
        webui_socket.routes(),
        kobold.routes,
        llama_cpp.routes,
        ollama.routes,
        ollama_models.routes,
        token_counts.routes,
        controller.routes,
        worker_routes.routes,
    )


def create_app(settings: LiveSettings) -> Flask:
    """Connects to nothing. The worker starts `app.extensions["gateway"]` once it has forked."""
    if "llm_server.server.gunicorn_worker" not in sys.modules:  # under any other worker, nothing would start it
        raise RuntimeError("llm-server needs its own worker. Run `llm-server web`, or use gunicorn.conf.py as it is.")
    gateway = Gateway(settings)
    app = FrontApp(gateway)
    app.url_map.strict_slashes = False  # a path may end in a slash
    Reporter(gateway).attach()
    tasks = Tasks(gateway)
    app.extensions |= {"batches": Batches(tasks), "responses": StoredResponses(tasks)}
    answer_errors_with(app, openai_error)
    for blueprint in (
        health.routes,
        *dialect_blueprints(),
        accounts.routes,
        cluster.routes,
        join.routes(gateway),
        batches.routes,
        admin_batches.routes,
        requests.routes,
        plan.routes,
        routes,
        stats.routes(gateway.link),
        metrics.routes,
        signing_in.routes(settings.current),
        account.page,
        account.api,
    ):
        app.register_blueprint(blueprint)
    _serve_without_v1(app)
    return app


def _serve_without_v1(app: Flask) -> None:
    """LiteLLM answers with or without /v1, and under Azure's /openai, so its clients' base URLs may be any of these."""
    rules = list(app.url_map.iter_rules())
    taken = {rule.rule for rule in rules}
    app.url_map.redirect_defaults = False
    for rule, prefix in itertools.product(rules, ("", "/openai", "/openai/v1")):
        if rule.rule.startswith("/v1/") and (path := prefix + rule.rule.removeprefix("/v1")) not in taken:
            app.url_map.add(Rule(path, rule.defaults, endpoint=rule.endpoint, methods=rule.methods))

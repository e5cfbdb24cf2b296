"""The proxy as a FastChat controller and worker."""

from flask import Flask

from llm_server.front.fastchat import controller, worker


def register(app: Flask) -> None:
    app.register_blueprint(controller.routes)
    app.register_blueprint(worker.routes)

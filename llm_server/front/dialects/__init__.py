"""One module per client protocol. Each translates to and from the OpenAI form, and offers a blueprint."""

from flask import Flask

from llm_server.front.dialects import openai


def register(app: Flask) -> None:
    app.register_blueprint(openai.routes)

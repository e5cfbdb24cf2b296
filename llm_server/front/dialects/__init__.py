"""One module per client protocol. Each translates to and from the OpenAI form, and offers a blueprint."""

from flask import Flask

from llm_server.front.cors import add_cors_headers
from llm_server.front.dialects import anthropic, kobold, openai, responses, token_counts, webui, webui_stream


def register(app: Flask) -> None:
    for dialect in (openai, responses, anthropic, webui, webui_stream, kobold, token_counts):
        app.register_blueprint(dialect.routes)
    app.after_request(add_cors_headers)

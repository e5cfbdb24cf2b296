"""One module per client protocol. Each translates to and from the OpenAI form, and offers a blueprint."""

from flask import Flask

from llm_server.front.dialects import (
    anthropic,
    kobold,
    llama_cpp,
    ollama,
    openai,
    responses,
    sillytavern,
    token_counts,
    webui,
    webui_stream,
)

_DIALECTS = (openai, responses, anthropic, webui, webui_stream, kobold, llama_cpp, ollama, sillytavern, token_counts)


def register(app: Flask) -> None:
    for dialect in _DIALECTS:
        app.register_blueprint(dialect.routes)

"""Every dialect's routes."""

from flask import Blueprint

from llm_server.front.dialects import openai
from llm_server.front.dialects.anthropic import routes as anthropic
from llm_server.front.dialects.fastchat import controller, worker_routes
from llm_server.front.dialects.ollama import models as ollama_models
from llm_server.front.dialects.ollama import routes as ollama
from llm_server.front.dialects.responses import routes as responses
from llm_server.front.dialects.textgen import kobold, llama_cpp, model_info, token_counts, webui, webui_socket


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
        model_info.routes,
        token_counts.routes,
        controller.routes,
        worker_routes.routes,
    )

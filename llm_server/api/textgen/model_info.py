"""The routes that name the default model. SillyTavern asks one of them before it calls a server connected."""

from flask import Blueprint, Response

from llm_server.api.textgen import common
from llm_server.server.context import current_context
from llm_server.server.responses import json_response

routes = Blueprint("sillytavern", __name__)


@routes.get("/v1/internal/model/info", defaults={"field": "model_name"})  # text-generation-webui
@routes.get("/v1/model", defaults={"field": "id"})  # TabbyAPI
@routes.get("/info", defaults={"field": "model_id"})  # Hugging Face
def default_model(field: str) -> Response:
    return json_response({field: common.default_model(current_context())})

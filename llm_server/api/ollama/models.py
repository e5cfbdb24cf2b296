"""Ollama's routes that list, describe and manage models. What only a model's own file could tell is left blank."""

import hashlib

from flask import Blueprint, Response

from llm_server.api.ollama.request import read_model
from llm_server.gateway.catalog import Catalog
from llm_server.protocol import support
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.jsonio import Json
from llm_server.server.context import RequestContext, current_context
from llm_server.server.errors import answer_errors_with
from llm_server.server.guards import public
from llm_server.server.responses import json_response

VERSION = "0.24.0"  # of the API that is served: clients choose features by it
_FAMILY = "unknown"
_LONG_AGO, _NEVER = "1970-01-01T00:00:00Z", "2200-01-01T00:00:00Z"
_ABILITIES = ("tools", "vision", "thinking")
_TEMPLATE_PARTS = {"tools": "{{ .Tools }}", "insert": "{{ .Suffix }}"}  # by which older clients know these
_CAPABILITIES = {"chat": ("completion", *_ABILITIES), "embedding": ("embedding",)}


def ollama_error(error: ApiError) -> Response:
    return json_response({"error": error.message}, error.status)


routes = Blueprint("ollama_models", __name__)
answer_errors_with(routes, ollama_error)


@routes.get("/api/version")
@public
def version() -> Response:
    return json_response({"version": VERSION})


@routes.get("/api/tags")
def list_models() -> Response:
    return json_response({"models": [_entry(*pair) for pair in _names(current_context()).items()]})


@routes.get("/api/ps")
def list_running() -> Response:
    context = current_context()
    catalog = context.gateway.catalog
    running = [
        _entry(name, model)
        | {"expires_at": _NEVER, "size_vram": 0, "context_length": catalog.context_length(model) or 0}
        for name, model in _names(context).items()
        if any(backend.serves(model) and not backend.pending_load(model) for backend in catalog.listing(model))
    ]
    return json_response({"models": running})


@routes.post("/api/show")
def show() -> Response:
    context = current_context()
    name = read_model(context.json())
    model, catalog = context.gateway.find_model(name, context.caller), context.gateway.catalog
    facts: Json = {"general.architecture": _FAMILY, "general.basename": name or model}
    if length := catalog.context_length(model):
        facts[f"{_FAMILY}.context_length"] = length
    capabilities = _capabilities(catalog, model)
    return json_response(
        {
            **dict.fromkeys(("modelfile", "license"), ""),
            "template": "".join(["{{ .Prompt }}", *(_TEMPLATE_PARTS.get(name, "") for name in capabilities)]),
            "parameters": f"num_ctx {length}" if length else "",
            "details": _details(),
            "model_info": facts,
            "capabilities": capabilities,
            "modified_at": _LONG_AGO,
        }
    )


@routes.post("/api/pull")
def pull() -> Response:
    """Some clients pull a model before they use it. One that the caller may use is there already."""
    context = current_context()
    if not (name := read_model(context.json())):
        raise bad_field("model", "is required")
    context.gateway.find_model(name, context.caller)
    return json_response(b'{"status":"success"}\n')  # which is also a stream of one line


@routes.post("/api/push")
@routes.post("/api/create")
@routes.post("/api/copy")
@routes.delete("/api/delete")
@routes.route("/api/blobs/<digest>", methods=["HEAD", "POST"])
def manage(digest: str = "") -> Response:
    message = "This server is shared, so only its admin can add, change or remove models. /api/tags lists yours."
    raise ApiError(403, message, "not_supported")


def _capabilities(catalog: Catalog, model: str) -> list[str]:
    """What the model can do. Clients hide what is not claimed, so it claims all that no engine is known to lack.

    Only `insert` must be known, since an editor that is not promised it writes such prompts itself.
    """
    backends = catalog.listing(model)
    lacked = {name for backend in backends for name in backend.lacks.get(model, ())}
    if any(support.fate(backend.engine, "chat", "tools") == support.REFUSED for backend in backends):
        lacked.update(_ABILITIES)  # these engines read and write nothing but text
    can = [name for name in _CAPABILITIES.get(catalog.kind_of(model), ()) if name not in lacked]
    can_insert = any("insert" not in backend.lacks.get(model, ["insert"]) for backend in backends)
    return [*can, "insert"] if can_insert and "completion" in can else can


def _names(context: RequestContext) -> dict[str, str]:
    catalog = context.gateway.catalog
    names = catalog.names_for(context.caller, context.settings)
    return {name: model for name, model in names.items() if catalog.kind_of(model) in _CAPABILITIES}


def _entry(name: str, model: str) -> Json:
    digest = hashlib.sha256(model.encode(errors="replace")).hexdigest()
    return {"name": name, "model": name, "modified_at": _LONG_AGO, "size": 0, "digest": digest, "details": _details()}


def _details() -> Json:
    blanks = dict.fromkeys(("parent_model", "format", "parameter_size", "quantization_level"), "")
    return blanks | {"family": _FAMILY, "families": [_FAMILY]}

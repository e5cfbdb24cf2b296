"""Every failure leaves as JSON, in the shape of the dialect whose route it was."""

from collections.abc import Callable

from flask import Blueprint, Flask, Response, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound

from llm_server.gateway import refusals
from llm_server.protocol.endpoints import UNSERVED_PATHS
from llm_server.protocol.errors import ApiError
from llm_server.queue.connection import QueueUnavailable
from llm_server.server.context import RequestContext, current_context
from llm_server.server.responses import as_api_error, json_response


def answer_errors_with(routes: Blueprint | Flask, shape: Callable[[ApiError], Response]) -> None:
    routes.register_error_handler(Exception, lambda raised: _error_response(current_context(), raised, shape))


def _error_response(context: RequestContext, raised: Exception, shape: Callable[[ApiError], Response]) -> Response:
    error = context.count_refusal(_translate(raised))
    context.note_error(error)
    response = shape(error)
    response.headers.update(error.headers)
    if isinstance(raised, ApiError):
        raised.drop_frames()
    return response


def openai_error(error: ApiError) -> Response:
    return json_response(error.openai_body(), error.status)


def _translate(error: Exception) -> ApiError:
    if isinstance(error, QueueUnavailable):
        return refusals.queue_unavailable(error)
    if isinstance(error, NotFound) and request.path in UNSERVED_PATHS:
        return ApiError(404, f"No backend serves {request.path} through this proxy.", "endpoint_not_served")
    if isinstance(error, NotFound):
        has_v1_too_many = request.path.startswith(("/v1/v1/", "/v1/api/"))  # Anthropic's and Ollama's clients
        hint = "Take /v1 off the end of the client's base URL" if has_v1_too_many else "Check the client's base URL"
        return ApiError(404, f"There is no route {request.path[:200]!r}. {hint}.", "not_found")
    if isinstance(error, MethodNotAllowed):
        allowed = ", ".join(sorted(error.valid_methods or ()))
        refusal = ApiError(405, f"This route takes {allowed}.", "method_not_allowed")
        refusal.headers["Allow"] = allowed
        return refusal
    if isinstance(error, HTTPException):
        return ApiError(error.code or 400, error.description or error.name, "invalid_request")
    return as_api_error(error)

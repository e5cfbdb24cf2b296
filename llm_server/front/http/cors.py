"""Lets pages on `cors_origins` read the API's replies. The list is read per request, so it follows a reload."""

from flask import Response

from llm_server.front.http.context import RequestContext
from llm_server.front.http.origins import is_cors_origin

PREFLIGHT_SECONDS = 600
EXPOSED_HEADERS = (
    "X-Request-Id, X-Queue-Wait-Ms, Retry-After, x-should-retry, "
    "x-ratelimit-limit-requests, x-ratelimit-remaining-requests, x-ratelimit-reset-requests"
)


def add_cors_headers(context: RequestContext, response: Response) -> Response:
    if not context.settings.cors_origins:
        return response
    environ, headers = context.environ, response.headers
    headers.add("Vary", "Origin")
    if not is_cors_origin(environ, context.settings):
        return response
    headers["Access-Control-Allow-Origin"] = environ["HTTP_ORIGIN"]
    headers["Access-Control-Expose-Headers"] = EXPOSED_HEADERS
    if environ["REQUEST_METHOD"] == "OPTIONS":
        headers["Access-Control-Allow-Methods"] = "GET, POST"
        headers["Access-Control-Allow-Headers"] = environ.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", "")
        headers["Access-Control-Allow-Private-Network"] = "true"  # Chrome asks, for a public page and a local proxy
        headers["Access-Control-Max-Age"] = str(PREFLIGHT_SECONDS)
    return response

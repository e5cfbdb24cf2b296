"""Puts the routes together, behind the key and the error handling."""

import base64
import hmac
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from llm_server.engine.errors import EngineError, InvalidRequest
from llm_server.engine.http.bodies import Body
from llm_server.engine.http.failures import Failure
from llm_server.engine.http.fastchat_routes import FastChatRoutes
from llm_server.engine.http.openai_routes import OpenAIRoutes
from llm_server.engine.http.service import Service

MAX_BODY_BYTES = 8 * 2**20


def create_app(service: Service, conversation: Body, key: str | None) -> web.Application:
    worker_routes = FastChatRoutes(service, conversation).table()
    worker_paths = {route.path for route in worker_routes}

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if not key or request.path == "/health" or hmac.compare_digest(_offered_key(request), key.encode()):
                return await handler(request)
            failure = Failure(401, "This engine needs its key, as `Authorization: Bearer KEY`.", code="invalid_api_key")
        except (InvalidRequest, EngineError) as error:
            failure = Failure.of(error)
        except web.HTTPRequestEntityTooLarge:
            failure = Failure(413, f"The body is larger than {MAX_BODY_BYTES // 2**20} MiB. Send less.")
        except web.HTTPClientError as error:
            failure = Failure(error.status, f"{error.reason}. docs/bundled-engine.md describes this engine.")
        except ConnectionError:
            return web.Response(status=499)  # the client has left, which is no fault to log
        if request.path not in worker_paths:
            return web.json_response(failure.for_openai(), status=failure.status)
        # FastChat's clients look for `error_code` in a 200.
        return web.json_response(
            failure.for_fastchat(), status=failure.status if failure.status in (401, 405, 413) else 200
        )

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app.add_routes([*OpenAIRoutes(service).table(), *worker_routes])
    return app


def _offered_key(request: web.Request) -> bytes:
    """A bearer token, or the password of Basic authentication, which is what a URL's userinfo becomes."""
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "bearer":
            return credentials.strip().encode()
        if scheme.lower() == "basic":
            return base64.b64decode(credentials).partition(b":")[2]
    return b""

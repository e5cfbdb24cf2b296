"""What an engine's HTTP statuses say about it, and how to ask a route that it may lack."""

from llm_server.backends.transport import Transport
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json

NO_SUCH_ROUTE = (404, 405, 501)
UNAVAILABLE = (502, 503, 504)  # it is starting or dead, so this says nothing about the request
TRY_AGAIN = (429, *UNAVAILABLE)


def probe(transport: Transport, path: str, method: str = "GET") -> bytes | int:
    """Sends an empty request, which makes nothing generate. Returns the body, or the status of a refusal."""
    try:
        return transport.read(path, {} if method == "POST" else None, method=method).strip()
    except ApiError as error:
        if error.status in UNAVAILABLE:
            raise
        return error.status


def get_if_served(transport: Transport, path: str) -> Json:
    """Reads a route that some versions lack. Only a 503 is raised, which says that the engine cannot serve."""
    try:
        return transport.get(path)
    except MalformedOutput:
        return {}
    except ApiError as error:
        if error.status == 503:
            raise
        return {}


def post_if_served(transport: Transport, path: str, body: Json) -> Json:
    try:
        return transport.post(path, body)
    except ApiError as error:
        if error.status not in NO_SUCH_ROUTE:
            raise
        return {}

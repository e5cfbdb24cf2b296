"""What an engine's HTTP statuses say about it."""

from llm_server.backends.transport import Transport
from llm_server.protocol.errors import ApiError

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

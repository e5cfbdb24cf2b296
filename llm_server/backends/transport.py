"""HTTP to one engine, on the connection pool under `requests`."""

import os
from collections.abc import Generator
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter

from llm_server.settings.model import Backend
from llm_server.wire import jsonio
from llm_server.wire.errors import ApiError, MalformedOutput, backend_error
from llm_server.wire.jsonio import Json

CONNECT_SECONDS = 5
MAX_REPLY_BYTES = 256 * 2**20
MAX_ERROR_BYTES = 2**16
_POOL_SIZE = 1024
_READ_BYTES = 2**16
_SLOWEST_UPLOAD = 100_000  # bytes per second


class BackendUnreachable(Exception):
    """No connection could be made, so the engine never saw the request."""


class BackendBroke(Exception):
    """The connection failed after the request was sent."""


class Transport:
    def __init__(self, config: Backend) -> None:
        self._request = requests.Request("GET", config.backend_url).prepare()  # turns userinfo into Basic auth
        self._path = self._request.path_url.rstrip("/")
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity", "User-Agent": "llm-server"}
        if login := f"Bearer {config.api_key}" if config.api_key else self._request.headers.get("Authorization"):
            self._headers["Authorization"] = login
        self._pool = self._new_pool()

    def _new_pool(self) -> Any:
        adapter, verify = HTTPAdapter(pool_maxsize=_POOL_SIZE), os.environ.get("REQUESTS_CA_BUNDLE") or True
        pool = adapter.get_connection_with_tls_context(self._request, verify)
        adapter.cert_verify(pool, self._request.url, verify, None)  # type: ignore[no-untyped-call]
        return pool

    def stream(
        self,
        path: str,
        body: Json | None,
        *,
        method: str = "POST",
        reuse: bool = True,
        most_bytes: float = MAX_REPLY_BYTES,
    ) -> Generator[bytes, None, None]:
        """A 2xx reply's bytes as they arrive. Closing the generator early hangs up."""
        response = self._open(method, path, None if body is None else jsonio.dumps(body), reuse)
        is_read = False
        try:
            if not 200 <= response.status < 300:
                raise _error_in(response.status, response.read(MAX_ERROR_BYTES))
            size = 0
            while piece := response.read1(_READ_BYTES, decode_content=True):
                size += len(piece)
                if size > most_bytes:
                    raise MalformedOutput(f"the reply is longer than {most_bytes / 2**20:g} MB")
                yield piece
            is_read = True
        except (urllib3.exceptions.HTTPError, OSError) as error:
            _pass_on_timeout(error)
            raise BackendBroke("the connection broke during the reply") from error
        finally:
            if not (is_read and reuse):
                response.close()
            response.release_conn()

    def read(self, path: str, body: Json | None = None, *, method: str = "GET") -> bytes:
        return b"".join(self.stream(path, body, method=method))

    def get(self, path: str) -> Json:
        return _as_object(self.read(path))

    def post(self, path: str, body: Json) -> Json:
        return _as_object(self.read(path, body, method="POST"))

    def _open(self, method: str, path: str, data: bytes | None, reuse: bool) -> Any:
        headers = self._headers if reuse else {**self._headers, "Connection": "close"}
        # Reads have no timeout of their own: the daemon watches each job's deadline, which saves a timer per token.
        timeout = urllib3.Timeout(connect=CONNECT_SECONDS + len(data or b"") / _SLOWEST_UPLOAD, read=None)
        may_be_stale = self._pool.num_requests > 0
        while True:
            try:
                return self._pool.urlopen(
                    method,
                    self._path + path,
                    body=data,
                    headers=headers,
                    retries=False,
                    redirect=False,
                    assert_same_host=False,
                    timeout=timeout,
                    preload_content=False,
                )
            except (urllib3.exceptions.ConnectTimeoutError, urllib3.exceptions.SSLError) as error:
                raise BackendUnreachable(_reason(error)) from error
            except (urllib3.exceptions.HTTPError, OSError) as error:
                _pass_on_timeout(error)
                if not may_be_stale:
                    raise BackendBroke("the connection closed before the reply began") from error
            # The engine may have dropped an idle connection just as it was reused, and the others with it.
            may_be_stale, self._pool = False, self._new_pool()


def _pass_on_timeout(error: BaseException | None) -> None:
    """A caller's deadline arrives as a TimeoutError thrown into the read, which urllib3 wraps as its own."""
    while error is not None:
        if isinstance(error, TimeoutError):
            raise TimeoutError(*error.args) from None
        error = error.__cause__ or error.__context__


def _reason(error: Exception) -> str:
    if isinstance(error, urllib3.exceptions.SSLError):
        return f"TLS failed ({error}); set REQUESTS_CA_BUNDLE for a private authority"
    return getattr(error.__cause__, "strerror", None) or "the connection timed out"


def _as_object(data: bytes) -> Json:
    if (reply := jsonio.object_or_none(data)) is None:
        raise MalformedOutput("the reply is not a JSON object")
    return reply


def _error_in(status: int, data: bytes) -> ApiError:
    if status < 400:
        return ApiError(502, f"The backend answered {status}, a redirect; check its backend_url.", "backend_error")
    return backend_error(status, jsonio.object_or_none(data) or {"message": data[:500].decode(errors="replace")})

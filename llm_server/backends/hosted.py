"""HTTP to a hosted API, through `requests`: it may lie behind the site's proxy, and it may ask to be left alone."""

import os
from collections.abc import Callable
from urllib.parse import urlsplit

import requests
import urllib3
from requests.utils import get_environ_proxies

from llm_server.backends.reading import without
from llm_server.backends.ticks import TickedReads
from llm_server.backends.transport import (
    CONNECT_SECONDS,
    BackendBroke,
    BackendUnreachable,
    Reply,
    Transport,
    tls_advice,
)
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Backend
from llm_server.settings.values import is_local

LONGEST_RETRY_AFTER_SECONDS = 3600
POOL_SIZE = 256
_NAME_THE_PERSON = (
    *("user", "user_id", "safety_identifier", "metadata", "client_metadata"),
    *("session_id", "chat_id", "conversation_id", "prompt_cache_key"),
)
_KEEP_THE_PROMPT = ("store", "prompt_cache_retention", "prompt_cache_options")
_READ_BYTES = 2**16


def transport_for(
    config: Backend,
    on_retry_after: Callable[[float], None] = lambda _: None,
    ticks: TickedReads | None = None,
    before_sending: Callable[[], None] = lambda: None,
) -> Transport:
    """`on_retry_after` is told how many seconds a hosted API has asked us to wait. It must not block."""
    return HostedTransport(config, on_retry_after) if config.is_hosted else Transport(config, ticks, before_sending)


def without_identity(body: Json) -> Json:
    """A request as a third party may see it."""
    return without(body, *_NAME_THE_PERSON, *_KEEP_THE_PROMPT)


class HostedTransport(Transport):
    def __init__(self, config: Backend, on_retry_after: Callable[[float], None]) -> None:
        super().__init__(config)
        self._on_retry_after = on_retry_after
        parts = urlsplit(config.public_url)
        self._origin = f"{parts.scheme}://{parts.netloc}"
        self._session = requests.Session()
        self._session.trust_env = False  # else a .netrc would replace the backend's key
        self._session.verify = os.environ.get("REQUESTS_CA_BUNDLE") or True
        self._session.proxies = {} if is_local(parts.hostname or "") else get_environ_proxies(config.public_url)
        self._session.mount(self._origin, requests.adapters.HTTPAdapter(pool_maxsize=POOL_SIZE))

    def _begin(self, method: str, target: str, media_type: str, data: bytes, reuse: bool) -> tuple[Reply, bytes]:
        self._session.cookies.clear()  # they would pass from one user's request to the next
        try:
            response = self._session.request(
                method,
                self._origin + target,
                data=data or None,
                headers=self._headers | {"Content-Type": media_type},
                stream=True,
                allow_redirects=False,
                timeout=(CONNECT_SECONDS, None),
            )
        except requests.RequestException as error:
            raise _explain(error) from error
        reply = _HostedReply(response)
        try:
            if response.status_code in (429, 503) and (seconds := _retry_after(response)):
                self._on_retry_after(seconds)
            return reply, reply.read()
        except BaseException as error:
            reply.close()
            if isinstance(error, ConnectionResetError):
                raise BackendBroke("the connection closed before the reply began") from error
            raise


class _HostedReply:
    def __init__(self, response: requests.Response) -> None:
        self._response = response
        self.status = response.status_code
        self.media_type = response.headers.get("Content-Type", "")

    def read(self) -> bytes:
        try:
            piece: bytes = self._response.raw.read1(_READ_BYTES, decode_content=True)
        except urllib3.exceptions.HTTPError as error:
            _raise_our_deadline(error)
            raise ConnectionResetError from error
        return piece

    def close(self) -> None:
        self._response.close()


def _raise_our_deadline(error: BaseException) -> None:
    """Unwraps a job's deadline, which the daemon throws into the read and urllib3 takes for an error of its own."""
    cause: BaseException | None = error
    while cause := cause and (cause.__cause__ or cause.__context__):
        if isinstance(cause, TimeoutError):
            raise cause from None


def _explain(error: requests.RequestException) -> Exception:
    """The failure in our own words, since the library's quote the URL, whose query may hold a key."""
    if isinstance(error, requests.exceptions.ProxyError):
        return BackendUnreachable("the proxy in HTTPS_PROXY or HTTP_PROXY could not reach it")
    if isinstance(error, requests.exceptions.SSLError):
        return BackendUnreachable(f"TLS failed; {tls_advice(error)}")
    if error.args and isinstance(error.args[0], urllib3.exceptions.MaxRetryError):
        return BackendUnreachable("no connection could be made")
    _raise_our_deadline(error)
    return BackendBroke("the connection closed before the reply began")


def _retry_after(response: requests.Response) -> float:
    try:
        seconds = urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except urllib3.exceptions.InvalidHeader:
        return 0
    return min(seconds, LONGEST_RETRY_AFTER_SECONDS)

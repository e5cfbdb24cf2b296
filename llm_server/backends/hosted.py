"""HTTP to a hosted API, through `requests`: it may lie behind the site's proxy, and it may ask to be left alone."""

import os
import re
import time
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
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Backend
from llm_server.settings.values import is_local

LONGEST_RETRY_AFTER_SECONDS = 3600
SPENT_REST_SECONDS = 300
FIRST_REST_SECONDS, LONGEST_REST_SECONDS = 1, 16  # where it is busy, and does not say for how long
POOL_SIZE = 256
_BUSY = (429, 503, 529)
_SPENT = re.compile(
    "insufficient.(quota|balance|credit|fund)|credit balance is too low|specified API usage limit|key limit exceeded"
    "|exhausted balance|used all available credits",
    re.IGNORECASE,
)
_SPENT_AT_THE_START = re.compile(rf"(?:[a-z]+ ){{0,4}}(?:{_SPENT.pattern})", re.IGNORECASE)
_ONLY_THIS_REQUEST = re.compile("fewer max_tokens|request too large", re.IGNORECASE)
_NAME_THE_PERSON = (
    *("user", "user_id", "safety_identifier", "metadata", "client_metadata"),
    *("session_id", "chat_id", "conversation_id", "prompt_cache_key"),
)
_KEEP_THE_PROMPT = ("store", "prompt_cache_retention", "prompt_cache_options")
_READ_BYTES = 2**16

OnRest = Callable[[float, str], None]


def transport_for(
    config: Backend,
    on_rest: OnRest = lambda seconds, why: None,
    ticks: TickedReads | None = None,
    before_sending: Callable[[], None] = lambda: None,
) -> Transport:
    """`on_rest` is told for how many seconds a hosted API should get no requests, and why. It must not block."""
    if config.is_hosted:
        return HostedTransport(config, on_rest, before_sending)
    return Transport(config, ticks, before_sending)


def without_identity(body: Json) -> Json:
    """A request as a third party may see it."""
    return without(body, *_NAME_THE_PERSON, *_KEEP_THE_PROMPT)


class HostedTransport(Transport):
    def __init__(self, config: Backend, on_rest: OnRest, before_sending: Callable[[], None]) -> None:
        super().__init__(config, before_sending=before_sending)
        self._on_rest = on_rest
        self._busy_seconds = self._busy_until = 0.0
        parts = urlsplit(config.public_url)
        self._origin = f"{parts.scheme}://{parts.netloc}"
        self._session = requests.Session()
        self._session.trust_env = False  # else a .netrc would replace the backend's key
        self._session.verify = os.environ.get("REQUESTS_CA_BUNDLE") or True
        self._session.proxies = {} if is_local(parts.hostname or "") else get_environ_proxies(config.public_url)
        self._session.mount(self._origin, requests.adapters.HTTPAdapter(pool_maxsize=POOL_SIZE))

    def _begin(self, method: str, target: str, media_type: str, data: bytes, reuse: bool) -> tuple[Reply, bytes]:
        self._before_sending()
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
            if response.ok and method == "POST":
                self._busy_seconds = 0
            return reply, reply.read()
        except BaseException as error:
            reply.close()
            if isinstance(error, ConnectionResetError):
                raise BackendBroke("the connection closed before the reply began") from error
            raise

    def _note_refusal(self, error: ApiError, reply: Reply) -> None:
        """Rests it if the next request would be refused too. No client's request may bring that about by itself."""
        assert isinstance(reply, _HostedReply)
        if _ONLY_THIS_REQUEST.search(error.message):
            return
        if _is_spent(error):
            self._on_rest(max(SPENT_REST_SECONDS, reply.retry_after), "its account is spent")
        elif error.status in _BUSY and reply.retry_after:
            self._on_rest(reply.retry_after, "it asked for that with Retry-After")
        elif error.status in _BUSY and (now := time.monotonic()) >= self._busy_until:
            self._busy_seconds = min(2 * self._busy_seconds or FIRST_REST_SECONDS, LONGEST_REST_SECONDS)
            self._busy_until = now + self._busy_seconds
            self._on_rest(self._busy_seconds, f"it answered {error.status}")


def _is_spent(error: ApiError) -> bool:
    if error.status in (400, 403):  # further on, these may quote the request
        return bool(_SPENT_AT_THE_START.match(error.message))
    return error.status == 402 or (error.status in (401, 429) and bool(_SPENT.search(f"{error.code} {error.message}")))


class _HostedReply:
    def __init__(self, response: requests.Response) -> None:
        self._response = response
        self.status = response.status_code
        self.media_type = response.headers.get("Content-Type", "")
        self.retry_after = _retry_after(response)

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

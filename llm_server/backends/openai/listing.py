"""Finds where a server keeps OpenAI's routes, under /v1 or at its address itself, and reads its model list."""

from llm_server.backends.reading import dig
from llm_server.backends.statuses import NO_SUCH_ROUTE, UNAVAILABLE
from llm_server.backends.transport import Transport
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json

MODELS = "/v1/models"
_NO_LIST = (400, *NO_SUCH_ROUTE)
# A server with no model list must have one of these.
_ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank"),
    *("/v1/audio/transcriptions", "/v1/audio/speech", "/v1/images/generations"),
)


class Listing:
    def __init__(self, transport: Transport) -> None:
        self.own_names: tuple[str, ...] = ()  # the engine's, as last listed
        self._transport = transport
        self._route: str | None = None  # the one that showed that the API is there

    @property
    def has_list(self) -> bool:
        return self._route == MODELS

    def read(self) -> list[Json]:
        """The listed models, or none if it serves without a list. Raises if it serves nothing."""
        if self._route is None:
            return self._find()
        entries = self._list()  # any answer shows that it lives, and a POST might wait behind its work
        if entries is None and self.has_list:
            raise MalformedOutput("it no longer lists its models")
        return entries or []

    def _find(self) -> list[Json]:
        for route in (MODELS, *_ROUTES):
            for self._transport.has_v1 in (True, False):
                if (entries := self._ask(route)) is not None:
                    self._route = route
                    return entries
        raise MalformedOutput("it has none of OpenAI's routes, with or without /v1; check its backend_url")

    def _ask(self, route: str) -> list[Json] | None:
        return self._list() if route == MODELS else [] if self._exists(route) else None

    def _list(self) -> list[Json] | None:
        try:
            answer = jsonio.object_or_none(self._transport.read(MODELS)) or {}
        except ApiError as error:
            if error.status not in _NO_LIST:
                raise
            return None
        if "data" not in answer:  # some servers answer 200 on any path
            return None
        if not isinstance(listed := answer["data"] or [], list):
            raise MalformedOutput("/v1/models holds no list of models")
        named = [entry for entry in listed if isinstance(dig(entry, "id"), str)]
        self.own_names = tuple(entry["id"] for entry in named)
        return self._transport.names.incoming(named, "id")

    def _exists(self, route: str) -> bool:
        """Whether the route refuses an empty request, as one that exists does without generating."""
        try:
            self._transport.read(route, {}, method="POST")
        except ApiError as error:
            if error.status in (401, 403, *UNAVAILABLE):
                raise
            return error.status not in NO_SUCH_ROUTE
        return False

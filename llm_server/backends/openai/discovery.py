"""Finds out where an engine keeps OpenAI's routes, what kind each model is and what it lacks. It takes no slot."""

import re

from llm_server.backends.reading import dig, models_in
from llm_server.backends.statuses import NO_SUCH_ROUTE, UNAVAILABLE, get_if_served, probe
from llm_server.backends.transport import Transport
from llm_server.protocol import jsonio
from llm_server.protocol.endpoints import ENDPOINTS, Kind, ModelKind
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json

MODELS = "/v1/models"
_NO_LIST = (400, *NO_SUCH_ROUTE)
# A server with no model list must have one of these.
_ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank"),
    *("/v1/audio/transcriptions", "/v1/audio/speech", "/v1/images/generations"),
)

_ANTHROPICS_REFUSAL = re.compile("invalid bearer token|x-api-key|anthropic-version", re.IGNORECASE)
_DOT = "data:image/gif;base64,R0lGODlhAQABAIAAAP///wAAACwAAAAAAQABAAACAkQBADs="
_POOLED: tuple[Kind, ...] = ("rerank", "embedding")
_ENCODER_VOCABULARIES = (3, 4)  # llama.cpp's numbers for WordPiece and Unigram, which chat models do not use


class ModelList:
    def __init__(self, transport: Transport, is_needed: bool) -> None:
        """The list is not needed where the admin has named the models."""
        self.own_names: tuple[str, ...] = ()  # the engine's, as last listed
        self._transport = transport
        self._is_needed = is_needed
        self._wants_anthropics_headers = False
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
            data = self._read_list()
        except ApiError as error:
            # A key may be good for requests alone, which one of the other routes will then show.
            is_barred = error.status in (401, 403) and not (self._is_needed or self.has_list)
            if error.status not in _NO_LIST and not is_barred:
                raise
            return None
        answer = jsonio.object_or_none(b'{"data":%b}' % data if data.startswith(b"[") else data) or {}  # Together's
        if "data" not in answer:  # some servers answer 200 on any path
            return None
        named = models_in(answer, "data", "id")
        self.own_names = tuple(entry["id"] for entry in named)
        return self._transport.names.incoming(named, "id")

    def _read_list(self) -> bytes:
        if self._wants_anthropics_headers:
            return self._transport.with_anthropics_headers().read(f"{MODELS}?limit=1000")
        try:
            return self._transport.read(MODELS)
        except ApiError as error:
            if not _ANTHROPICS_REFUSAL.search(error.message):
                raise
        self._wants_anthropics_headers = True
        return self._read_list()

    def _exists(self, route: str) -> bool:
        """Whether the route refuses an empty request, as one that exists does without generating."""
        try:
            self._transport.read(route, {}, method="POST")
        except ApiError as error:
            if error.status in (401, 403, *UNAVAILABLE):
                raise
            return error.status not in NO_SUCH_ROUTE
        return False


def unknown(transport: Transport, entry: Json) -> ModelKind | None:
    return None


def vllm(transport: Transport, entry: Json) -> ModelKind | None:
    """Goes by its routes, since it has only those that its model can serve. An embedder can also rerank."""
    kinds: tuple[Kind, ...] = ("chat", "embedding", "rerank", "transcription", "speech", "image")
    served = (ENDPOINTS[kind] for kind in kinds if probe(transport, ENDPOINTS[kind].path) == 405)
    return next((endpoint.model_kind for endpoint in served), None)


def sglang(transport: Transport, entry: Json) -> ModelKind | None:
    info = get_if_served(transport, "/model_info") or get_if_served(transport, "/get_model_info")
    if info.get("is_generation") is not False:
        return None
    return "rerank" if "SequenceClassification" in str(info.get("architectures")) else "embedding"


def llama_cpp(transport: Transport, entry: Json) -> ModelKind | None:
    """Goes by the arguments that a router lists, or else by which routes a single server has switched on."""
    vocabulary = dig(entry, "meta", "vocab_type")
    if isinstance(arguments := dig(entry, "status", "args"), list):
        reranks, embeds = (
            any(str(word).startswith(flag) for word in arguments) for flag in ("--rerank", "--embedding")
        )
    elif vocabulary is not None:
        reranks, embeds = (probe(transport, ENDPOINTS[kind].path, "POST") == 400 for kind in _POOLED)
    else:
        return None
    if reranks:
        return "rerank"
    # A chat model still chats under --embeddings, and nothing but its name tells it from a decoder that only embeds.
    return "embedding" if embeds and (vocabulary in _ENCODER_VOCABULARIES or "embed" in entry["id"].lower()) else None


def tei(transport: Transport, entry: Json) -> ModelKind | None:
    return "embedding" if dig(get_if_served(transport, "/info"), "model_type", "embedding") is not None else "rerank"


def infinity(transport: Transport, entry: Json) -> ModelKind | None:
    return "rerank" if "rerank" in str(entry.get("capabilities")) else "embedding"


def tokenizer_lacks(transport: Transport, entry: Json) -> list[str] | None:
    """Nothing is known to be lacking, but its tokenizer can be asked about filling in the middle."""
    return [] if probe(transport, "/tokenize") == 405 else None


def vllm_lacks(transport: Transport, entry: Json) -> list[str] | None:
    """Has it render a request with a tool and one with an image, which it refuses as it would refuse a chat."""
    if tokenizer_lacks(transport, entry) is None:
        return None
    tools = [{"type": "function", "function": {"name": "f"}}]
    image = [{"type": "image_url", "image_url": {"url": _DOT}}]
    lacks = []
    for ability, content, fields, words in (
        ("tools", "Hi", {"tools": tools, "tool_choice": "auto"}, "tool-call-parser"),
        ("vision", image, {}, "not a multimodal model"),
    ):
        try:
            body = {"model": entry["id"], "messages": [{"role": "user", "content": content}], **fields}
            transport.read("/v1/chat/completions/render", body, method="POST")
        except ApiError as error:
            lacks += [ability] if words in error.message else []
    return lacks


def sglang_lacks(transport: Transport, entry: Json) -> list[str] | None:
    if tokenizer_lacks(transport, entry) is None:
        return None
    info = get_if_served(transport, "/model_info")
    stated = {"tools": "tool_call_parser", "vision": "has_image_understanding", "thinking": "reasoning_parser"}
    return [ability for ability, key in stated.items() if not info.get(key, True)]


def llama_cpp_lacks(transport: Transport, entry: Json) -> list[str] | None:
    """Its health check reads the rest, from /props."""
    return [] if dig(entry, "meta", "vocab_type") is not None or dig(entry, "status", "args") else None

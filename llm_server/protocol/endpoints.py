"""The table of endpoints: how each kind of request is checked, measured, charged and answered."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

from llm_server.protocol.errors import ApiError

Kind = Literal[
    "chat", "completion", "embedding", "rerank", "transcription", "translation", "speech", "image", "image_edit"
]
ModelKind = Literal["chat", "embedding", "rerank", "transcription", "speech", "image"]


class Endpoint(NamedTuple):
    path: str  # here, and on an engine whose profile names no other
    model_kind: ModelKind  # the models that it is made for
    input_field: str  # what an error about its size points at
    # Text: the reply is OpenAI chunks or choices, which can be continued. Results: a JSON list with an entry for each
    # input. Opaque: bytes or events that only the engine and the client read, charged by slot time.
    reply: Literal["text", "results", "opaque"]
    is_multipart: bool = False  # its input field is then an upload
    other_paths: tuple[str, ...] = ()

    @property
    def generates_text(self) -> bool:
        return self.reply == "text"


ENDPOINTS: Mapping[Kind, Endpoint] = MappingProxyType(
    {
        "chat": Endpoint("/v1/chat/completions", "chat", "messages", "text"),
        "completion": Endpoint("/v1/completions", "chat", "prompt", "text"),
        "embedding": Endpoint("/v1/embeddings", "embedding", "input", "results"),
        "rerank": Endpoint("/v1/rerank", "rerank", "documents", "results", other_paths=("/rerank", "/v2/rerank")),
        "transcription": Endpoint("/v1/audio/transcriptions", "transcription", "file", "opaque", is_multipart=True),
        "translation": Endpoint("/v1/audio/translations", "transcription", "file", "opaque", is_multipart=True),
        "speech": Endpoint("/v1/audio/speech", "speech", "input", "opaque"),
        "image": Endpoint("/v1/images/generations", "image", "prompt", "opaque"),
        "image_edit": Endpoint("/v1/images/edits", "image", "image", "opaque", is_multipart=True),
    }
)
# Routes that OpenAI's clients know, and that have no row.
UNSERVED_PATHS = ("/v1/moderations", "/v1/images/variations", "/v1/realtime", "/v1/videos", "/v1/fine_tuning/jobs")


def not_served(kind: Kind, model: str, detail: str = "") -> ApiError:
    message = f"No backend serves {ENDPOINTS[kind].path} for the model {model!r}. Name another. {detail[:300]}"
    return ApiError(400, message.strip(), "endpoint_not_served", param="model")

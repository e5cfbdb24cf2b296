"""The table of endpoints: how each kind of request is checked, measured, charged and answered."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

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

    @property
    def generates_text(self) -> bool:
        return self.reply == "text"


ENDPOINTS: Mapping[Kind, Endpoint] = MappingProxyType(
    {
        "chat": Endpoint("/v1/chat/completions", "chat", "messages", "text"),
        "completion": Endpoint("/v1/completions", "chat", "prompt", "text"),
        "embedding": Endpoint("/v1/embeddings", "embedding", "input", "results"),
        "rerank": Endpoint("/v1/rerank", "rerank", "documents", "results"),
        "transcription": Endpoint("/v1/audio/transcriptions", "transcription", "file", "opaque", is_multipart=True),
        "translation": Endpoint("/v1/audio/translations", "transcription", "file", "opaque", is_multipart=True),
        "speech": Endpoint("/v1/audio/speech", "speech", "input", "opaque"),
        "image": Endpoint("/v1/images/generations", "image", "prompt", "opaque"),
        "image_edit": Endpoint("/v1/images/edits", "image", "image", "opaque", is_multipart=True),
    }
)

"""Asks an engine what kind of model an entry of its list is. None of it takes a slot. None means "it does not say"."""

from llm_server.backends.openai.checks import optional
from llm_server.backends.reading import dig
from llm_server.backends.statuses import probe
from llm_server.backends.transport import Transport
from llm_server.protocol.endpoints import ENDPOINTS, Kind, ModelKind
from llm_server.protocol.jsonio import Json

_POOLED: tuple[Kind, ...] = ("rerank", "embedding")
_ENCODER_VOCABULARIES = (3, 4)  # llama.cpp's numbers for WordPiece and Unigram, which chat models do not use


def unknown(transport: Transport, entry: Json) -> ModelKind | None:
    return None


def vllm(transport: Transport, entry: Json) -> ModelKind | None:
    """Goes by its routes, since it has only those that its model can serve. An embedder can also rerank."""
    kinds: tuple[Kind, ...] = ("chat", "embedding", "rerank", "transcription", "speech", "image")
    served = (ENDPOINTS[kind] for kind in kinds if probe(transport, ENDPOINTS[kind].path) == 405)
    return next((endpoint.model_kind for endpoint in served), None)


def sglang(transport: Transport, entry: Json) -> ModelKind | None:
    info = optional(transport, "/model_info") or optional(transport, "/get_model_info")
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
    return "embedding" if dig(optional(transport, "/info"), "model_type", "embedding") is not None else "rerank"


def infinity(transport: Transport, entry: Json) -> ModelKind | None:
    return "rerank" if "rerank" in str(entry.get("capabilities")) else "embedding"

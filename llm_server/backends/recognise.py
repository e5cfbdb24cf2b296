"""Picks the adapter for a backend."""

from llm_server.backends.base import Adapter
from llm_server.backends.fastchat.adapter import FastChatAdapter
from llm_server.backends.ollama.adapter import OllamaAdapter
from llm_server.backends.openai import profiles
from llm_server.backends.openai.adapter import OpenAIAdapter
from llm_server.backends.reading import dig
from llm_server.backends.statuses import NO_SUCH_ROUTE, probe
from llm_server.backends.transport import Transport
from llm_server.backends.vllm_demo import VllmDemoAdapter
from llm_server.backends.whisper_cpp import TITLE, WhisperCppAdapter
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Backend


def adapter_for(config: Backend, transport: Transport) -> Adapter:
    """May ask the engine what it is, and so raise what an adapter's methods raise."""
    adapters: dict[str, type[Adapter]] = {
        "openai": OpenAIAdapter,
        "ollama": OllamaAdapter,
        "fastchat": FastChatAdapter,
        "vllm-demo": VllmDemoAdapter,
        "whisper.cpp": WhisperCppAdapter,
    }
    return adapters[config.mode or _recognise(transport)](config, transport)


def _recognise(transport: Transport) -> str:
    """Nothing here makes an engine generate."""
    try:
        owner = dig(jsonio.object_or_none(transport.read("/v1/models")), "data", 0, "owned_by")
    except ApiError as error:
        if error.status not in (400, *NO_SUCH_ROUTE):
            raise
    else:
        profile = profiles.by_owner(owner)
        may_be_ollama = profile is None or profile.name == "ollama"  # some known engines imitate its routes
        return "ollama" if may_be_ollama and probe(transport, "/") == b"Ollama is running" else "openai"
    if "model_names" in _worker_status(transport):
        return "fastchat"
    if isinstance(page := probe(transport, "/"), bytes) and TITLE in page:
        return "whisper.cpp"
    return "vllm-demo" if probe(transport, "/generate") == 405 else "openai"  # 405: it exists, for POST


def _worker_status(transport: Transport) -> Json:
    answer = probe(transport, "/worker_get_status", "POST")
    return (jsonio.object_or_none(answer) if isinstance(answer, bytes) else None) or {}

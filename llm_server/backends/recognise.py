"""Finds out what a backend is: which adapter it needs, and whether it is this very proxy."""

from collections.abc import Callable

from llm_server.backends.base import Adapter
from llm_server.backends.fastchat.adapter import FastChatAdapter
from llm_server.backends.ollama.adapter import OllamaAdapter
from llm_server.backends.openai import profiles
from llm_server.backends.openai.adapter import OpenAIAdapter
from llm_server.backends.reading import dig
from llm_server.backends.statuses import NO_SUCH_ROUTE, probe
from llm_server.backends.transport import BackendBroke, BackendUnreachable, Transport
from llm_server.backends.vllm_demo import VllmDemoAdapter
from llm_server.backends.whisper_cpp import TITLE, WhisperCppAdapter
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError, MalformedOutput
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


def refuse_own_front(transport: Transport, own_epoch: Callable[[], str | None]) -> None:
    """Raises BackendUnreachable if the backend feeds our own queue. It asks, since a front can have any address."""
    try:
        answer = transport.get("/v1/queue/epoch")
    except (ApiError, BackendBroke, MalformedOutput):
        return  # an engine has no such route
    if answer.get("object") != "queue_epoch":
        return
    if not answer.get("epoch"):
        raise BackendUnreachable("it is an llm-server that cannot reach its queue")
    if answer["epoch"] == own_epoch():
        raise BackendUnreachable("it is this proxy itself; write the engine's address in its backend_url")


def _recognise(transport: Transport) -> str:
    """Nothing here makes an engine generate."""
    try:
        owner = dig(jsonio.object_or_none(transport.read("/v1/models")), "data", 0, "owned_by")
    except ApiError as error:
        if error.status in (401, 403):  # its adapter knows other ways to ask
            return "openai"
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

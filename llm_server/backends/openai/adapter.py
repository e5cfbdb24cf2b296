"""Engines that speak OpenAI's API: vLLM, llama.cpp, SGLang, TGI, the bundled engine and others."""

import contextlib
from collections.abc import Generator
from typing import Any

from llm_server.backends.base import Adapter, Description
from llm_server.backends.openai.samplers import for_engine
from llm_server.backends.openai.tokenize import count_with
from llm_server.protocol import sse
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind

PATHS = {"chat": "/v1/chat/completions", "completion": "/v1/completions", "embedding": "/v1/embeddings"}
_ENGINES_BY_OWNER = {"vllm": "vllm", "llamacpp": "llama.cpp", "sglang": "sglang", "llm-server": "llm-server"}
_CONTINUE_CHATS = ("vllm", "llama.cpp", "sglang", "llm-server")
_STOP_AFTER_HANG_UP = ("vllm", "sglang", "tgi", "llm-server")


class OpenAIAdapter(Adapter):
    engine = ""  # until it has been recognised

    def describe(self) -> Description:
        entries = self._list_models()
        self.engine = self.engine or self._recognise(entries)
        self.always_streams = self.engine not in _STOP_AFTER_HANG_UP
        slots, context = self._capacity(entries)
        contexts = {entry["id"]: positive(entry.get("max_model_len")) or context or 0 for entry in entries}
        return Description(
            self.engine,
            contexts,
            slots,
            guessed_slots={"vllm": 32, "sglang": 32, "ollama": 1}.get(self.engine, 4),
            continues=("chat", "completion") if self.engine in _CONTINUE_CHATS else ("completion",),
        )

    def _list_models(self) -> list[Json]:
        try:
            listed = self.transport.get("/v1/models").get("data") or []
        except ApiError as error:
            if error.status not in (404, 405) or not self.config.models:
                raise
            return []
        if not isinstance(listed, list):
            raise MalformedOutput("/v1/models holds no list of models")
        return [entry for entry in listed if isinstance(entry, dict) and isinstance(entry.get("id"), str)]

    def _recognise(self, entries: list[Json]) -> str:
        owner = str(entries[0].get("owned_by")) if entries else ""
        if owner in _ENGINES_BY_OWNER:
            return _ENGINES_BY_OWNER[owner]
        if owner == "library":
            return "ollama"
        return "tgi" if self._optional("/info").get("router") == "text-generation-router" else "openai"

    def _capacity(self, entries: list[Json]) -> tuple[int | None, int | None]:
        """Slots, and the context length of models that state none of their own."""
        if self.engine == "llama.cpp":
            props = self._optional("/props")
            context = dig(props, "default_generation_settings", "n_ctx") or dig(entries, 0, "meta", "n_ctx")
            return positive(props.get("total_slots")), positive(context)
        if self.engine == "sglang":
            info = self._optional("/server_info") or self._optional("/get_server_info")
            return positive(dig(info, "internal_states", 0, "effective_max_running_requests_per_dp")), None
        if self.engine == "tgi":
            info = self._optional("/info")
            return positive(info.get("max_concurrent_requests")), positive(info.get("max_total_tokens"))
        if self.engine == "vllm":
            self._optional("/health")  # its model list still answers after the engine behind it has died
        return positive(dig(entries, 0, "slots")), None

    def _optional(self, path: str) -> Json:
        try:
            return self.transport.get(path)
        except MalformedOutput:
            return {}
        except ApiError as error:
            if error.status == 503:
                raise
            return {}

    def stream(self, kind: Kind, body: Json) -> Generator[bytes, None, None]:
        options = {**(body.get("stream_options") or {}), "include_usage": True}
        request = for_engine(self.engine, {**body, "stream": True, "stream_options": options})
        reader = sse.EventReader()
        # llama-server closes the connection after a stream without saying that it will.
        pieces = self.transport.stream(PATHS[kind], request, reuse=self.engine != "llama.cpp")
        with contextlib.closing(pieces):
            for piece in pieces:
                if events := reader.feed(piece):
                    yield events
        if last := reader.feed(b"\n\n"):  # an end marker with no blank line after it
            yield last if last == sse.DONE or last.endswith(b"}\n\n") else b""

    def reply(self, kind: Kind, body: Json) -> Json:
        request = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
        return self.transport.post(PATHS[kind], for_engine(self.engine, request))

    def count_tokens(self, kind: Kind, body: Json) -> Json | None:
        return count_with(self.engine, self.transport, kind, body)


def positive(value: Any) -> int | None:
    return value if type(value) is int and 0 < value < 10**12 else None


def dig(value: Any, *path: str | int) -> Any:
    """A nested value in something that an engine sent, or None."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value

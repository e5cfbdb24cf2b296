"""Ollama, through its own API. Its OpenAI routes put a template round raw prompts, and silently cut long ones."""

import contextlib
import re
from collections.abc import Generator, Iterator
from typing import Any

from llm_server.backends import residency
from llm_server.backends.base import Adapter, Description
from llm_server.backends.ollama import translate
from llm_server.backends.ollama.translate import ForcedCall
from llm_server.backends.openai.fields import low_to_high
from llm_server.backends.openai.infill import cannot_fill_in, with_context_in_prompt
from llm_server.backends.reading import dig, models_in, positive
from llm_server.backends.translating import options
from llm_server.backends.translating.native import embedding_reply
from llm_server.backends.translating.streams import ChunkWriter
from llm_server.backends.transport import BackendBroke, Transport
from llm_server.protocol import support
from llm_server.protocol.endpoints import ModelKind
from llm_server.protocol.errors import ApiError, MalformedOutput, backend_error
from llm_server.protocol.fields import optional
from llm_server.protocol.frames import read_frames
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.protocol.usage import Usage
from llm_server.settings.model import Backend

ENGINE = "ollama"
LOOKUPS_PER_CHECK = 4  # so that a server with many models still answers its health check in time
# Ollama outlives the process that runs a model, and reports that one's death as an error like any other.
_RUNNER_DIED = ("an error was encountered while running the model", "model runner has unexpectedly stopped")
_ABILITIES = ("tools", "vision", "thinking", "insert")


class OllamaAdapter(Adapter):
    def __init__(self, config: Backend, transport: Transport) -> None:
        super().__init__(config, transport)
        self._contexts: dict[tuple[str, str], int] = {}  # by name and digest
        self._shown: set[tuple[str, str]] = set()
        self._capabilities: dict[str, list[Any]] = {}  # of the models for which it lists any

    def describe(self) -> Description:
        tags = models_in(self.transport.get("/api/tags"), "models", "name")
        digests = {name: str(entry.get("digest")) for name, entry in self._by_our_names(tags).items()}
        loaded = self._by_our_names(models_in(self.transport.get("/api/ps"), "models", "name"))
        contexts, lacks, unloaded, lookups = {}, {}, [], 0
        kinds: dict[str, ModelKind] = {}
        for name in self.config.models or digests:
            listed = name if name in digests else f"{name}:latest"
            key = (listed, digests.get(listed, ""))
            if listed in digests and key not in self._shown and lookups < LOOKUPS_PER_CHECK:
                self._contexts[key], lookups = self._stated_context(listed), lookups + 1
                self._shown.add(key)
            if in_force := positive(dig(loaded, listed, "context_length")):
                self._contexts[key] = in_force
            if can := self._capabilities.get(listed):
                lacks[name] = [ability for ability in _ABILITIES if ability not in can]
                if "embedding" in can and "completion" not in can:
                    kinds[name] = "embedding"
            contexts[name] = self._contexts.get(key, 0)
            if listed not in loaded:
                unloaded.append(name)
        names = tuple(entry["name"] for entry in tags)
        # Whether a partial chat message is continued depends on each model's template, so that is not claimed.
        return Description(
            "ollama", contexts, guessed_slots=1, unloaded=tuple(unloaded), kinds=kinds, lacks=lacks, listed=names
        )

    def _by_our_names(self, entries: list[Json]) -> dict[str, Json]:
        return {entry["name"]: entry for entry in self.transport.names.incoming(entries, "name")}

    def _stated_context(self, model: str) -> int:
        """The Modelfile's `num_ctx`. Without one the server's own default applies, which shows only once loaded."""
        try:
            shown = self.transport.post("/api/show", {"model": model})
        except ApiError:
            return 0
        self._capabilities[model] = can if isinstance(can := shown.get("capabilities"), list) else []
        stated = re.search(r"^num_ctx\s+([0-9]{1,9})\s*$", str(shown.get("parameters")), re.MULTILINE)
        trained = dig(shown, "model_info", f"{dig(shown, 'model_info', 'general.architecture')}.context_length")
        return min(int(stated[1]), positive(trained) or 2**31) if stated else 0

    def explain(self, error: ApiError) -> ApiError:
        if error.message.endswith("does not support insert"):
            return cannot_fill_in()
        return super().explain(error)

    def swapper(self) -> residency.Swapper:
        return residency.Ollama(self.transport)

    def stream(self, kind: Kind, body: Json) -> Generator[bytes, None, None]:
        support.fit(ENGINE, kind, body)
        request = _chat_request(body) if kind == "chat" else _raw_request(with_context_in_prompt(body))
        samplers, length, writer = options.read_samplers(body), options.read_length(body), ChunkWriter(kind, body)
        if length == 0:  # which Ollama would read as no limit
            yield writer.end("length")
            return
        if length:
            samplers["num_predict"] = length
        if "repetition_penalty" in samplers:
            samplers["repeat_penalty"] = samplers.pop("repetition_penalty")
        if output_format := translate.output_format(body.get("response_format") or {}):
            request["format"] = output_format
        request |= {"model": body["model"], "stream": True, "options": samplers, "truncate": False, "shift": False}
        if forced := ForcedCall.asked_in(body) if kind == "chat" else None:
            request |= {"tools": forced.tools, "format": forced.schema}
        while True:
            pieces = self.transport.stream("/api/chat" if kind == "chat" else "/api/generate", request)
            try:
                with contextlib.closing(pieces):
                    frames = read_frames(pieces)
                    yield from _events(map(forced.as_call, frames) if forced else frames, writer, kind == "chat")
                return
            except ApiError as error:
                if error.status != 400 or "think" not in request or "think" not in error.message:
                    raise
            # The model cannot think, or knows no levels of it.
            if isinstance(request.pop("think"), str):
                request["think"] = True

    def reply(self, kind: Kind, body: Json) -> Json:
        support.fit(ENGINE, kind, body)
        texts = options.read_texts(ENGINE, body, "input")
        request = {"model": body["model"], "input": texts, "truncate": False}
        if dimensions := optional(body, "dimensions", int):
            request["dimensions"] = dimensions
        reply = self.transport.post("/api/embed", request)
        return embedding_reply(reply.get("embeddings"), len(texts), positive(reply.get("prompt_eval_count")))


def _raw_request(body: Json) -> Json:
    request: Json = {"prompt": options.read_prompt(ENGINE, body)}
    # Filling in the middle needs the model's template.
    request |= {"suffix": suffix} if (suffix := optional(body, "suffix", str)) else {"raw": True}
    if body.get("logprobs") is not False and (alternatives := optional(body, "logprobs", int)) is not None:
        request |= {"logprobs": True, "top_logprobs": alternatives}
    return request


def _chat_request(body: Json) -> Json:
    if not body.get("tools") and support.is_in_use("tool_choice", body.get("tool_choice")):
        raise support.unsupported(ENGINE, "'tool_choice' without tools", "tool_choice")
    request: Json = {"messages": _messages(body["messages"])}
    if body.get("tools") and body.get("tool_choice") != "none":
        request["tools"] = body["tools"]
    if optional(body, "logprobs", bool):
        request |= {"logprobs": True, "top_logprobs": optional(body, "top_logprobs", int) or 0}
    if effort := optional(body, "reasoning_effort", str):
        request["think"] = False if effort == "none" else low_to_high(effort)
    elif isinstance(thinks := dig(body, "chat_template_kwargs", "enable_thinking"), bool):
        request["think"] = thinks
    return request


def _messages(given: list[Json]) -> list[Json]:
    messages, tool_names = [], {}
    for index, message in enumerate(given):
        where = f"messages[{index}]"
        images: list[Any] = []
        content = options.read_content(ENGINE, message, where, images)
        calls = translate.earlier_calls(message, where)
        tool_names.update({call["id"]: call["function"]["name"] for call in calls})
        call_id = optional(message, "tool_call_id", str, f"{where}.")
        extras = {
            "images": [translate.image_data(image, f"{where}.content") for image in images],
            "thinking": message.get("reasoning") or message.get("reasoning_content"),
            "tool_calls": calls,
            "tool_call_id": call_id,
            "tool_name": tool_names.get(call_id),
        }
        messages.append(
            {"role": options.read_role(message), "content": content} | {k: v for k, v in extras.items() if v}
        )
    return messages


def _events(frames: Iterator[Json], writer: ChunkWriter, is_chat: bool) -> Iterator[bytes]:
    calls_made = 0
    for frame in frames:
        if frame.get("error"):
            if str(frame["error"]).startswith(_RUNNER_DIED):
                raise BackendBroke("its model runner stopped")
            raise backend_error(None, frame)
        text = dig(frame, "message", "content") if is_chat else frame.get("response")
        if not isinstance(text, str) and (text is not None or not frame.get("done")):
            raise MalformedOutput("a frame has no text")
        delta: Json = {}
        if thinking := dig(frame, "message", "thinking"):
            delta["reasoning"] = thinking
        if calls := dig(frame, "message", "tool_calls"):
            delta["tool_calls"] = translate.new_calls(calls, calls_made)
            calls_made += len(calls)
        logprobs = translate.logprobs(frame.get("logprobs"), is_chat)
        if text or delta or logprobs:
            yield writer.chunk(text or "", None, logprobs, **delta)
        if frame.get("done"):
            reason = "length" if frame.get("done_reason") == "length" else "tool_calls" if calls_made else "stop"
            prompt, generated = positive(frame.get("prompt_eval_count")), positive(frame.get("eval_count"))
            yield writer.end(reason, Usage(prompt or 0, generated or 0) if prompt or generated else None)

"""FastChat's model workers."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

from llm_server.backends.base import Adapter, Description
from llm_server.backends.fastchat.templates import Conversation
from llm_server.backends.reading import positive
from llm_server.backends.statuses import post_if_served
from llm_server.backends.translating import options
from llm_server.backends.translating.native import (
    GUESSED_CONTEXT,
    configured_template,
    cumulative_frames,
    embedding_reply,
)
from llm_server.backends.translating.streams import ChunkWriter, GrowingText
from llm_server.backends.transport import Transport
from llm_server.protocol import support
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.fastchat_errors import raise_if_failed
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.protocol.usage import Usage
from llm_server.settings.model import Backend

ENGINE = "fastchat"
# The worker's decoder takes the spaces out of these once they are complete.
_TIDIED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclass(frozen=True)
class _Model:
    context: int
    conversation: Conversation | None
    keeps_first_space: bool


class FastChatAdapter(Adapter):
    def __init__(self, config: Backend, transport: Transport) -> None:
        super().__init__(config, transport)
        self._template = configured_template(config)
        self._models: dict[str, _Model] = {}

    def describe(self) -> Description:
        status = self.transport.post("/worker_get_status", {})
        names = status.get("model_names")
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise MalformedOutput("/worker_get_status holds no list of model names")
        self._models = {name: self._models.get(name) or self._learn(name) for name in self.config.models or names}
        models = self._models.values()
        continues: tuple[Kind, ...] = ()
        if all(model.keeps_first_space for model in models):
            can_chat = self._template or all(m.conversation and m.conversation.is_understood for m in models)
            continues = ("chat", "completion") if can_chat else ("completion",)
        contexts = {name: model.context for name, model in self._models.items()}
        return Description(ENGINE, contexts, positive(status.get("slots")), continues=continues)

    def _learn(self, name: str) -> _Model:
        context = positive(post_if_served(self.transport, "/model_details", {"model": name}).get("context_length"))
        offered = {} if self._template else post_if_served(self.transport, "/worker_get_conv_template", {"model": name})
        conversation = None if offered.get("conv") is None else Conversation(offered["conv"])
        # A SentencePiece tokenizer puts a space before every text, which shows here as an extra token. It also takes
        # one off every reply, so a continued reply would lose the space at the splice.
        empty, newline = self._count(name, ""), self._count(name, "\n")
        keeps_first_space = empty is not None and newline == empty + 1
        return _Model(context or 0, conversation, keeps_first_space)

    def _count(self, model: str, prompt: str) -> int | None:
        count = post_if_served(self.transport, "/count_token", {"model": model, "prompt": prompt}).get("count")
        return count if type(count) is int and count >= 0 else None

    def _model(self, body: Json) -> _Model:
        if (model := self._models.get(body["model"])) is None:
            raise ApiError(503, "The worker no longer serves this model.", "backend_error")
        return model

    def stream(self, kind: Kind, body: Json) -> Generator[bytes, None, None]:
        support.fit(ENGINE, kind, body)
        prompt, samplers = self._prompt(kind, body), options.read_samplers(body)
        if kind == "chat" and (conversation := self._model(body).conversation):
            samplers["stop"] = [*samplers.get("stop", ()), *filter(None, conversation.stop)]
            samplers["stop_token_ids"] = [*samplers.get("stop_token_ids", ()), *conversation.stop_token_ids]
        writer, length = ChunkWriter(kind, body), self._length(kind, body, prompt)
        if length == 0:
            yield writer.end("length")
            return
        request = {"model": body["model"], "prompt": prompt, "max_new_tokens": length, "echo": False, **samplers}
        with cumulative_frames(self.transport, "/worker_generate_stream", request, length) as frames:
            yield from _events(frames, writer, GrowingText((*samplers.get("stop", ()), *_TIDIED)), length)

    def _prompt(self, kind: Kind, body: Json) -> str:
        if kind != "chat":
            return options.read_prompt(ENGINE, body)
        if (template := self._template or self._model(body).conversation) is None:
            raise ApiError(400, "This model has no conversation template. Use /v1/completions.", "no_template")
        messages, reply_so_far = options.read_text_chat(ENGINE, body)
        return template.prompt(messages) + reply_so_far

    def _length(self, kind: Kind, body: Json, prompt: str) -> int:
        """The reply's limit, lowered to what fits, since a worker would silently cut the prompt to make room."""
        wanted = options.read_length(body)
        context = min(filter(None, (self._model(body).context, self.config.context_length)), default=0)
        if not context:
            return GUESSED_CONTEXT if wanted is None else wanted
        used = self._count(body["model"], prompt)
        if used is None:
            return context // 2 if wanted is None else wanted
        room = context - used - 1
        if room < 1:
            message = f"The prompt is too long: {used} tokens > {context - 2} maximum. Shorten it."
            raise ApiError(400, message, "context_length_exceeded", param="messages" if kind == "chat" else "prompt")
        return room if wanted is None else min(wanted, room)

    def reply(self, kind: Kind, body: Json) -> Json:
        support.fit(ENGINE, kind, body)
        texts = options.read_texts(ENGINE, body, "input")
        reply = post_if_served(self.transport, "/worker_get_embeddings", {"model": body["model"], "input": texts})
        if not raise_if_failed(reply):
            raise support.unsupported(ENGINE, "embeddings", "model")
        return embedding_reply(reply.get("embedding"), len(texts), positive(reply.get("token_num")))

    def count_tokens(self, kind: Kind, body: Json) -> Json | None:
        count = self._count(body["model"], self._prompt(kind, body))
        return None if count is None else {"count": count}


def _events(frames: Iterator[Json], writer: ChunkWriter, growing: GrowingText, length: int) -> Iterator[bytes]:
    uncounted = 0
    for frame in map(raise_if_failed, frames):
        text, reason, usage = frame.get("text"), frame.get("finish_reason"), Usage.reported_in(frame)
        if not isinstance(text, str):
            raise MalformedOutput("a frame has no text")
        if usage and text and not usage.generated:
            uncounted = 1  # the plain worker counts from 0
        tokens = min(length, usage.generated + uncounted) if usage else 0
        if not reason:
            yield writer.text(growing.advance(text), tokens)
        elif reason in ("stop", "length"):
            if reason == "length" and tokens == length - 1:
                tokens = length
            yield writer.text(growing.finish(text), tokens) + writer.end(reason, usage and Usage(usage.prompt, tokens))
        else:
            raise MalformedOutput("the worker abandoned the reply")

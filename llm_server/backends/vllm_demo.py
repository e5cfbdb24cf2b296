"""vLLM's demo server, `vllm.entrypoints.api_server`: one route, and frames that hold the prompt and all text so far."""

from collections.abc import Generator

from llm_server.backends.base import Adapter, Description
from llm_server.backends.reading import dig
from llm_server.backends.statuses import NO_SUCH_ROUTE
from llm_server.backends.translating import options
from llm_server.backends.translating.native import GUESSED_CONTEXT, configured_template, cumulative_frames
from llm_server.backends.translating.streams import ChunkWriter, GrowingText
from llm_server.backends.transport import BackendBroke, Transport
from llm_server.protocol import support
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.settings.model import Backend

ENGINE = "vllm-demo"
UNNAMED_MODEL = "default"
_LEAST_TOP_P = 1e-6  # it refuses 0


class VllmDemoAdapter(Adapter):
    cuts_prompts = True

    def __init__(self, config: Backend, transport: Transport) -> None:
        super().__init__(config, transport)
        self._template = configured_template(config)

    def describe(self) -> Description:
        try:
            self.transport.read("/health")
        except ApiError as error:
            if error.status not in NO_SUCH_ROUTE:  # early versions lack it
                raise
        continues: tuple[Kind, ...] = ("chat", "completion") if self._template else ("completion",)
        return Description(ENGINE, {UNNAMED_MODEL: 0}, guessed_slots=32, continues=continues)

    def stream(self, kind: Kind, body: Json) -> Generator[bytes, None, None]:
        support.fit(ENGINE, kind, body)
        prompt, samplers, length = self._prompt(kind, body), options.read_samplers(body), options.read_length(body)
        writer, growing = ChunkWriter(kind, body), GrowingText(samplers.get("stop", ()))
        if length == 0:
            yield writer.end("length")
            return
        length = length or self.config.context_length or GUESSED_CONTEXT
        if "top_p" in samplers:
            samplers["top_p"] = max(samplers["top_p"], _LEAST_TOP_P)
        # Any key that is not a sampling option, even `model`, makes it fail.
        request = {"prompt": prompt, "stream": True, "max_tokens": length, **samplers}
        text, tokens = "", 0
        with cumulative_frames(self.transport, "/generate", request, length) as frames:
            for tokens, frame in enumerate(frames, 1):
                whole = dig(frame, "text", 0) if isinstance(frame.get("text"), list) else None
                if not isinstance(whole, str) or not whole.startswith(prompt):
                    raise MalformedOutput("a frame's text does not start with the prompt")
                text = whole[len(prompt) :]
                yield writer.text(growing.advance(text), tokens)
        if not tokens:
            raise BackendBroke("the stream ended before the reply began")
        # It gives no finish reason, but sends a frame for each token.
        yield writer.text(growing.finish(text)) + writer.end("length" if tokens >= length else "stop")

    def _prompt(self, kind: Kind, body: Json) -> str:
        if kind != "chat":
            return options.read_prompt(ENGINE, body)
        if self._template is None:
            message = "This model has no chat template. Use /v1/completions, or ask the admin to set a chat_template."
            raise ApiError(400, message, "no_template")
        messages, reply_so_far = options.read_text_chat(ENGINE, body)
        return self._template.prompt(messages) + reply_so_far

    def reply(self, kind: Kind, body: Json) -> Json:
        raise support.unsupported(ENGINE, "embeddings", "model")

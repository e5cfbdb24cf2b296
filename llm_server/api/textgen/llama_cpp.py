"""llama.cpp's own routes to complete and to fill in, and the properties that its clients ask for first."""

from flask import Blueprint, Response, request

from llm_server.api.textgen.output import choices_in, logprobs_in
from llm_server.api.textgen.request import read_completion
from llm_server.gateway.attempt import KeepAlive
from llm_server.gateway.inference import Inference
from llm_server.protocol import sse
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.server.context import current_context
from llm_server.server.responses import json_response, place_comment, stream_response

routes = Blueprint("llama_cpp", __name__)


class LlamaCppStream:
    """llama.cpp's stream. Each choice ends in an event with `stop: true`, and there is no end marker."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._finish_reasons: dict[str, object] = {}

    def events(self, events: bytes) -> bytes:
        pieces = []
        for choice in choices_in(sse.chunks(events)):
            if choice.get("finish_reason"):
                self._finish_reasons[str(choice.get("index") or 0)] = choice["finish_reason"]
            if choice.get("text"):
                pieces.append(sse.event(_content(choice) | {"stop": False}))
        return b"".join(pieces)

    def keep_alive(self, keep_alive: KeepAlive) -> bytes:
        return place_comment(keep_alive)

    def end(self) -> bytes:
        return b"".join(
            sse.event({"index": index, "content": ""} | _ending(self._inference, self._finish_reasons.get(str(index))))
            for index in range(self._inference.prepared.request.sequences)
        )

    def error(self, error: ApiError) -> bytes:
        return sse.event(error.openai_body())


@routes.post("/completion")
def complete() -> Response:
    context = current_context()
    # With no limit it runs to the end of the context, where some engines would stop after 16 tokens.
    return _answer(context.open("completion", read_completion(context.json()), chosen=["max_tokens"]))


@routes.post("/infill")
def infill() -> Response:
    context = current_context()
    return _answer(context.open("completion", _read_infill(context.json()), chosen=["max_tokens"]))


def _read_infill(given: Json) -> Json:
    """Its `prompt` is the start of the middle. At the end of a file, a newline stands in for the suffix."""
    prefix, suffix, middle = (optional(given, name, str) or "" for name in ("input_prefix", "input_suffix", "prompt"))
    body = {name: value for name, value in read_completion(given).items() if not name.endswith(("_prefix", "_suffix"))}
    return body | {"prompt": prefix + middle, "middle_length": len(middle), "suffix": suffix or "\n"}


def _answer(inference: Inference) -> Response:
    if inference.prepared.request.stream:
        return stream_response(inference, LlamaCppStream(inference))
    choices = choices_in([sse.parse(inference.reply())])
    results = [_content(choice) | _ending(inference, choice.get("finish_reason")) for choice in choices]
    return json_response(results[0] if len(results) == 1 else results)


@routes.get("/props")
def properties() -> Response:
    """The model's name and context. The template is empty because a model's backends may each have their own."""
    context = current_context()
    model = context.gateway.find_model(request.args.get("model"), context.caller)
    defaults = {"n_ctx": context.gateway.catalog.context_length(model) or 0}
    return json_response({"model_alias": model, "chat_template": "", "default_generation_settings": defaults})


def _content(choice: Json) -> Json:
    content = {"index": choice.get("index") or 0, "content": choice.get("text") or ""}
    return content | {"completion_probabilities": logprobs} if (logprobs := logprobs_in(choice)) else content


def _ending(inference: Inference, finish_reason: object) -> Json:
    assert inference.usage is not None
    return {
        "stop": True,
        "stop_type": "limit" if finish_reason == "length" else "eos",
        "model": inference.prepared.shown_model,
        "tokens_evaluated": inference.usage.prompt,
        "tokens_predicted": inference.usage.generated,
    }

"""Which requests may give up their slot and go on later."""

from llm_server.front.inference.continuation import request_obstacle
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Request

MAX_PAUSES = 8  # of one request, so that it finishes. Background work has no such bound


def would_go_on_unchanged(request: Request) -> bool:
    """Whether a continued reply is as good as an undisturbed one. A failover asks less, since it has no choice."""
    if not request.endpoint.generates_text or request_obstacle(request):
        return False
    if request.kind == "completion" and request.max_tokens is None:
        return False  # the engine's default length, 16 tokens in vLLM, would count from the pause
    body = request.body
    return not (_has_seed(body) or _has_logprobs(body))


def _has_seed(body: Json) -> bool:
    return body.get("seed") not in (None, -1)  # llama.cpp and its front ends spell "none" as -1


def _has_logprobs(body: Json) -> bool:
    """For a completion, 0 asks for the chosen token's."""
    asked = (body.get(field) for field in ("logprobs", "prompt_logprobs"))
    return any(value is not None and value is not False for value in asked) or bool(body.get("n_probs"))

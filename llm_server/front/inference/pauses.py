"""Which requests may give up their slot and go on later."""

from llm_server.front.inference.continuable_fields import first_not_continuable
from llm_server.front.inference.continuation import request_obstacle
from llm_server.protocol.request import Request

MAX_PAUSES = 8  # of one request, so that it finishes. A batch's line has no such bound


def is_pausable(request: Request) -> bool:
    """Whether a reply that is continued from its text, at any point, is the same as an undisturbed one."""
    if not request.endpoint.generates_text or request_obstacle(request):
        return False
    if request.kind == "completion" and request.max_tokens is None:
        return False  # the engine's default length, 16 tokens in vLLM, would count from the pause
    return first_not_continuable(request.body) is None

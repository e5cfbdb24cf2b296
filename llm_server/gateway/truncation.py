"""Shortens a prompt that an engine found too long, for the APIs whose clients ask for that and never compact."""

from llm_server.gateway.prepare import PreparedRequest
from llm_server.gateway.prompt_size import BYTES_PER_TOKEN, prefix_hashes, read_prompt
from llm_server.protocol import jsonio
from llm_server.protocol.jsonio import Json

MAX_CUTS = 6
KEPT = 0.7  # of the prompt, by each cut. Only the engine knows what fits, so dense text may need several
BYTES_PER_MEDIA_PART = 2000


def shortened(prepared: PreparedRequest) -> PreparedRequest | None:
    """A chat without its oldest turns, or an embedding request with shorter texts. None if nothing more can go."""
    body, room = prepared.request.body, BYTES_PER_TOKEN * (prepared.largest_context or 2**31)
    shorter = _without_oldest_turns(body, room) if "messages" in body else _with_shorter_inputs(body, room)
    if shorter == body:
        return None
    request = prepared.request._replace(content=shorter)
    prompt, model = read_prompt(request), prepared.requirements.model
    return prepared._replace(
        request=request.packed(),
        requirements=prepared.requirements._replace(least_context=0),
        prompt_tokens=prompt.estimated_tokens,
        cache_tokens=prepared.cache_tokens * prompt.estimated_tokens // prepared.prompt_tokens,
        fewest_tokens=prompt.fewest_tokens() // request.prompts,
        prefixes=prefix_hashes(request, prompt, model + prepared.cache_salt) if prepared.prefixes else [],
    )


def _without_oldest_turns(chat: Json, room: int) -> Json:
    """The system message and the user's last one stay. Once those are all, the oldest calls after them go."""
    messages = chat["messages"]
    first = int(messages[0]["role"] == "system")
    starts = [index for index in range(first + 1, len(messages)) if messages[index]["role"] == "user"]
    if not starts:
        first += 1
        starts = [index for index in range(first + 1, len(messages)) if messages[index]["role"] == "assistant"]
    if not starts:
        return chat
    sizes = list(map(_size, messages))
    size = sum(sizes) + len(jsonio.dumps(chat.get("tools")))
    excess, dropped = size - KEPT * min(size, room), first
    for start in starts:
        excess, dropped = excess - sum(sizes[dropped:start]), start
        if excess <= 0:
            break
    return chat | {"messages": messages[:first] + messages[dropped:]}


def _size(message: Json) -> int:
    parts = message["content"] if isinstance(message["content"], list) else [{"text": message["content"]}]
    sizes = (len(jsonio.dumps(part["text"])) if "text" in part else BYTES_PER_MEDIA_PART for part in parts)
    return sum(sizes) + len(jsonio.dumps(message.get("tool_calls")))


def _with_shorter_inputs(body: Json, room: int) -> Json:
    most = max(1, min(room, int(KEPT * max(map(len, body["input"])))))
    return body | {"input": [text[:most] for text in body["input"]]}

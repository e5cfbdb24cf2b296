"""Continuing a reply on another attempt, so that the client sees one stream."""

from llm_server.wire import sse
from llm_server.wire.errors import MalformedOutput
from llm_server.wire.jsonio import Json
from llm_server.wire.request import LENGTH_FIELDS, Request
from llm_server.wire.usage import Usage

MAX_KEPT_CHARACTERS = 2**20
_PARSE_AFTER_BYTES = 2**16
_CONSTRAINTS = ("grammar", "json_schema", "regex", "ebnf", "structured_outputs", "echo", "suffix", "use_beam_search")


class Transcript:
    """What a client has been sent. Events are kept as bytes, and boiled down to text only when they pile up."""

    def __init__(self) -> None:
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._text = ""
        self._tokens = 0
        self._obstacle: str | None = None
        self._finished = 0
        self._head: Json = {}
        self.is_empty = True

    def add(self, events: bytes) -> None:
        self.is_empty = False
        self._unread.append(events)
        self._unread_bytes += len(events)
        if self._unread_bytes > _PARSE_AFTER_BYTES:
            self._read()

    @property
    def text(self) -> str:
        self._read()
        return self._text

    @property
    def tokens(self) -> int:
        """Counted as one per event that carries output, which is how engines stream."""
        self._read()
        return self._tokens

    def has_finished(self, request: Request) -> bool:
        self._read()
        return self._finished >= request.sequences

    def obstacle(self, request: Request) -> str | None:
        """Why continuing would be wrong, or None."""
        body = request.body
        if not self.tokens and not self._obstacle and not self._finished:
            return None
        if self._obstacle:
            return self._obstacle
        if request.work > 1:
            return "it has several choices"
        if (body.get("response_format") or {}).get("type") not in (None, "text") or any(
            value for key, value in body.items() if key in _CONSTRAINTS or key.startswith("guided_")
        ):
            return "its output is constrained"
        if request.kind == "completion":
            return None if isinstance(body["prompt"], str) else "its prompt is not a single text"
        if body.get("tool_choice") not in (None, "auto", "none"):
            return "it must end in a tool call"
        last = body["messages"][-1]
        if last["role"] == "assistant" and not (
            body.get("continue_final_message") and type(last.get("content")) is str
        ):
            return "the conversation ends in an assistant message"
        return None

    def continued(self, request: Request) -> Json:
        """The body that asks for the rest of the reply."""
        body = dict(request.body)
        if not self.tokens:
            return body
        for field in (*LENGTH_FIELDS, "min_tokens"):
            if isinstance(body.get(field), int):
                body[field] = max(0, body[field] - self._tokens)
        if request.kind == "completion":
            return {**body, "prompt": body["prompt"] + self._text}
        *earlier, last = body["messages"]
        if last["role"] == "assistant":
            messages = [*earlier, {**last, "content": last["content"] + self._text}]
        else:
            messages = [*earlier, last, {"role": "assistant", "content": self._text}]
        return {**body, "messages": messages, "continue_final_message": True, "add_generation_prompt": False}

    def length_reached(self, request: Request) -> bytes:
        """The closing event of a reply that had used up `max_tokens` when it broke off."""
        nothing: Json = {"delta": {}} if request.kind == "chat" else {"text": ""}
        return sse.event({**self._head, "choices": [{"index": 0, **nothing, "finish_reason": "length"}]})

    def _read(self) -> None:
        events, texts = b"".join(self._unread), [self._text]
        self._unread, self._unread_bytes = [], 0
        try:
            for chunk in sse.chunks(events):
                self._head = self._head or {k: chunk[k] for k in ("id", "object", "created", "model") if k in chunk}
                texts.extend(self._read_choice(choice) for choice in chunk.get("choices") or ())
            self._text = "".join(texts)
        except (MalformedOutput, AttributeError, TypeError):
            self._obstacle = "the backend sent a malformed event"
        if len(self._text) > MAX_KEPT_CHARACTERS:
            self._obstacle, self._text = "it is longer than a million characters", ""

    def _read_choice(self, choice: Json) -> str:
        delta = choice.get("delta") or {}
        text: str = choice.get("text") or delta.get("content") or ""
        other = not delta.keys() <= {"role", "content"} and any(delta[k] for k in delta.keys() - {"role", "content"})
        if other:
            self._obstacle = "a tool call or reasoning was under way"
        self._tokens += bool(text or other)
        self._finished += bool(choice.get("finish_reason"))
        return text


class Seam:
    """Trims the start of a later attempt: its role chunk, and the earlier text if the engine repeats it."""

    def __init__(self, transcript: Transcript) -> None:
        self.tokens_before = transcript.tokens
        # An echo arrives in one piece. After a single token it cannot be told from a token that starts the same way.
        self._echo = transcript.text if transcript.tokens > 1 else ""
        self._is_past = False

    def trim(self, events: bytes) -> bytes:
        if self._is_past and b'"role"' not in events:
            return events
        return b"".join(sse.event(chunk) for chunk in sse.chunks(events) if self._keep(chunk))

    def _keep(self, chunk: Json) -> bool:
        choices = chunk.get("choices")
        if not isinstance(choices, list) or len(choices) != 1 or not isinstance(choices[0], dict):
            return True
        choice = choices[0]
        delta = choice.get("delta")
        if not isinstance(delta, dict):
            self._is_past = True
            return True
        if not choice.get("index"):
            delta.pop("role", None)
        if not self._is_past and isinstance(text := delta.get("content"), str) and text:
            delta["content"], self._is_past = text.removeprefix(self._echo), True
        return any(delta.values()) or bool(choice.get("finish_reason"))

    def whole_usage(self, last: Usage) -> Usage:
        """The last attempt counted the earlier text as prompt."""
        prompt = max(0, last.prompt - self.tokens_before)
        return Usage(prompt, last.generated + self.tokens_before, min(last.cached, prompt), last.estimated)

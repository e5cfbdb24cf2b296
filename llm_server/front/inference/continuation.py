"""Continuing a reply on another attempt, so that the client sees one stream."""

from llm_server.protocol import sse
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import LENGTH_FIELDS, Request
from llm_server.protocol.usage import Usage

MAX_KEPT_CHARACTERS = 2**20
_PARSE_AFTER_BYTES = 2**16
_CONSTRAINTS = ("grammar", "json_schema", "regex", "ebnf", "structured_outputs", "echo", "suffix", "use_beam_search")


class EchoInDoubt(Exception):
    """A single token came back at the seam: the engine's echo of it, or a next token that starts the same way."""


def request_obstacle(request: Request) -> str | None:
    """Why no reply to this request could be continued, or None."""
    body = request.body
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
    if last["role"] == "assistant" and not (body.get("continue_final_message") and type(last.get("content")) is str):
        return "the conversation ends in an assistant message"
    return None


class Transcript:
    """What a client has been sent. Events are kept as bytes, and boiled down to text only when they pile up."""

    def __init__(self) -> None:
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._text = ""
        self._tokens = 0
        self._blank_tokens = 0  # at the end of the text
        self._obstacle: str | None = None
        self._finished: frozenset[str] = frozenset()  # indexes of choices
        self._head: Json = {}
        self.is_empty = True
        self.starts_over = False  # after EchoInDoubt: the next attempt has to write that token again by itself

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

    def rough_tokens(self) -> int:
        """Parses nothing, so it also counts the few events that carry no output."""
        return self._tokens + b"".join(self._unread).count(b"\n\n")

    def has_finished(self, request: Request) -> bool:
        self._read()
        return len(self._finished) >= request.sequences

    def obstacle(self, request: Request) -> str | None:
        """Why continuing would be wrong, or None."""
        if not self.tokens and not self._obstacle and not self._finished:
            return None
        if self._obstacle:
            return self._obstacle
        return request_obstacle(request)

    def prefill(self, request: Request) -> tuple[str, int]:
        """The text that the next attempt is given, and its tokens. It is expected to write the remainder again."""
        if request.kind != "chat":
            return self.text, self._tokens
        # Many chat templates trim a message, and the model would then repeat the whitespace.
        text, tokens = self.text.rstrip(), self._tokens - self._blank_tokens
        return ("", 0) if self.starts_over and tokens == 1 else (text, tokens)

    def continued(self, request: Request) -> Json:
        """The body that asks for the rest of the reply."""
        body = dict(request.body)
        text, tokens = ("", 0) if self.is_empty else self.prefill(request)
        if not tokens:
            return body
        for field in (*LENGTH_FIELDS, "min_tokens"):
            if isinstance(body.get(field), int):
                body[field] = max(0, body[field] - tokens)
        if request.kind == "completion":
            return {**body, "prompt": body["prompt"] + text}
        *earlier, last = body["messages"]
        if last["role"] == "assistant":
            messages = [*earlier, {**last, "content": last["content"] + text}]
        else:
            messages = [*earlier, last, {"role": "assistant", "content": text}]
        return {**body, "messages": messages, "continue_final_message": True, "add_generation_prompt": False}

    def length_reached(self, request: Request) -> bytes:
        """The closing event of a reply that had used up `max_tokens` when it broke off."""
        nothing: Json = {"delta": {}} if request.kind == "chat" else {"text": ""}
        return sse.event({**self._head, "choices": [{"index": 0, **nothing, "finish_reason": "length"}]})

    def _read(self) -> None:
        if not self._unread:
            return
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
        if text or other:
            self._tokens += 1
            self._blank_tokens = self._blank_tokens + 1 if text.isspace() else 0
        if choice.get("finish_reason"):
            self._finished |= {str(choice.get("index"))}
        return text


class Seam:
    """Trims from the start of a later attempt what the client has: the role, an echoed prefill, text written again."""

    def __init__(self, transcript: Transcript, request: Request) -> None:
        prefill, self._tokens_before = transcript.prefill(request)
        self._written_again = transcript.text[len(prefill) :]
        self._echoes: tuple[str, ...] = ()
        if prefill and request.kind == "chat":
            last = request.body["messages"][-1]
            whole = last["content"] + prefill if last["role"] == "assistant" else prefill
            self._echoes = (whole, whole.lstrip(), prefill)

    def trim(self, events: bytes) -> bytes:
        """Raises EchoInDoubt, or ApiError if the new text does not fit the old."""
        if not self._echoes and not self._written_again and b'"role"' not in events:
            return events
        return b"".join(sse.event(chunk) for chunk in sse.chunks(events) if self._keep(chunk))

    def _keep(self, chunk: Json) -> bool:
        choices = chunk.get("choices")
        if not isinstance(choices, list) or len(choices) != 1 or not isinstance(choices[0], dict):
            return True
        choice = choices[0]
        delta = choice.get("delta")
        if not isinstance(delta, dict):
            return True
        if not choice.get("index"):
            delta.pop("role", None)
        if isinstance(text := delta.get("content"), str) and text:
            delta["content"] = self._without_repeat(self._without_echo(text))
        has_more = any(delta.values())
        if (has_more or choice.get("finish_reason")) and self._written_again.strip():
            raise _does_not_fit()
        return has_more or bool(choice.get("finish_reason"))

    def _without_echo(self, text: str) -> str:
        """An echo comes first and in one piece, so it is longer than any one token that it holds."""
        echo, self._echoes = next(filter(text.startswith, self._echoes), ""), ()
        if echo and self._tokens_before == 1:
            raise EchoInDoubt
        return text[len(echo) :]

    def _without_repeat(self, text: str) -> str:
        same = min(len(text), len(self._written_again))
        same = next((index for index in range(same) if text[index] != self._written_again[index]), same)
        text, self._written_again = text[same:], self._written_again[same:]
        if text and self._written_again.isspace():
            self._written_again = ""  # it chose other whitespace this time, which changes no word
        return text

    def whole_usage(self, last: Usage) -> Usage:
        """The backend counted the prefill as prompt. An estimate is of the client's own prompt."""
        prompt = last.prompt if last.estimated else max(0, last.prompt - self._tokens_before)
        return Usage(prompt, last.generated + self._tokens_before, min(last.cached, prompt), last.estimated)


def _does_not_fit() -> ApiError:
    message = "The backend failed. The reply cannot be continued, because the next backend began it differently."
    return ApiError(502, message, "backend_failed")

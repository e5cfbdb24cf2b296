"""What a client has been sent of a reply, whether it can go on unchanged, and how to ask for the rest."""

from typing import NamedTuple

from llm_server.gateway.continuable_fields import first_not_continuable
from llm_server.protocol import sse
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import LENGTH_FIELDS, Request
from llm_server.protocol.usage import Usage

MAX_KEPT_CHARACTERS = 2**20
DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, which vLLM and SGLang keep
_PARSE_AFTER_BYTES = 2**18  # some 1,000 tokens, so most replies are never parsed
_CONSTRAINTS = ("grammar", "json_schema", "regex", "ebnf", "structured_outputs", "echo", "suffix", "use_beam_search")
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_TEXT_FIELDS = frozenset({"role", "content", *_REASONING_FIELDS})
_REASONING_BUDGETS = ("thinking_budget_tokens", "thinking_token_budget")

MAX_PAUSES = 8  # of one request, so that it finishes. A batch's line has no such bound


def request_obstacle(request: Request) -> str | None:
    """Why no partial answer to this request can be continued, or None."""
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


class Prefill(NamedTuple):
    """What the next attempt is given. It is expected to write again whatever else the client has."""

    reasoning: str = ""
    answer: str = ""
    tokens: int = 0  # of both
    reasoning_tokens: int = 0


class Transcript:
    """Events are kept as bytes, and boiled down to text only when they pile up."""

    def __init__(self) -> None:
        self._unread: list[bytes] = []
        self._unread_bytes = self._unread_events = 0
        self._text = self._reasoning = ""
        self._tokens = self._reasoning_tokens = 0
        self._blank_tokens = 0  # at the end
        self._count: Usage | None = None  # the engine's, of the first `_counted_runs` of the unread events
        self._counted_runs = 0
        self._obstacle: str | None = None
        self._finished: frozenset[str] = frozenset()  # indexes of choices
        self._head: Json = {}
        self.reasoning_fields: tuple[str, ...] = ()
        self.first_count = Usage()  # the engine's, which says how much of the client's own prompt was cached
        self.has_reasoning_count = False  # some engines give none
        self.is_empty = True
        self.starts_over = False  # the next attempt has to write the reasoning, or a single token, again by itself

    def add(self, events: bytes) -> None:
        self.is_empty = False
        self._unread.append(events)
        self._unread_bytes += len(events)
        self._unread_events += events.count(b"\n") // 2
        if self._unread_bytes > _PARSE_AFTER_BYTES:
            self._read()

    def count(self, so_far: Usage) -> None:
        """Takes an engine's count of all that has been added."""
        self._count, self._counted_runs = so_far, len(self._unread)
        if not self.prompt_tokens:
            self.first_count = so_far
        self.has_reasoning_count |= bool(so_far.reasoning)

    @property
    def prompt_tokens(self) -> int:
        return self.first_count.prompt

    def forget_reasoning(self) -> None:
        """For when another takes its place."""
        self._read()
        self._reasoning, self._tokens, self._reasoning_tokens = "", 0, 0

    @property
    def text(self) -> str:
        self._read()
        return self._text

    @property
    def reasoning(self) -> str:
        self._read()
        return self._reasoning

    @property
    def tokens(self) -> int:
        """The engine's last count, and one for each event with output that came after it."""
        self._read()
        return self._tokens

    def rough_tokens(self) -> int:
        """Parses nothing, so it also counts the few events that carry no output."""
        return self._tokens + self._unread_events

    @property
    def has_only_reasoned(self) -> bool:
        """Any backend can then take over, if need be by reasoning afresh."""
        return bool(self.reasoning) and not self._text.strip()

    def has_finished(self, request: Request) -> bool:
        self._read()
        return len(self._finished) >= request.sequences

    def obstacle(self, request: Request) -> str | None:
        """Why another attempt would be wrong, or None."""
        if not self.tokens and not self._obstacle and not self._finished:
            return None
        if self._obstacle or (self.has_only_reasoned and request.work == 1):
            return self._obstacle
        if self._reasoning and _has_own_prefill(request):
            return "the conversation ends in an assistant message"
        return request_obstacle(request)

    def prefill(self, request: Request) -> Prefill:
        if first_not_continuable(request.body):
            return Prefill()
        if request.kind != "chat":
            may_have_default_length = request.max_tokens is None and self.tokens <= DEFAULT_COMPLETION_TOKENS
            return Prefill() if may_have_default_length else Prefill("", self.text, self._tokens)
        # Many chat templates trim a message, and the model would then repeat the whitespace.
        answer, tokens = self.text.rstrip(), self._tokens - self._blank_tokens
        if not self.has_only_reasoned:
            is_in_doubt = self.starts_over and tokens == 1
            is_empty = is_in_doubt or not answer
            return Prefill() if is_empty else Prefill(self._reasoning, answer, tokens, self._reasoning_tokens)
        if self.starts_over or tokens <= 1 or request_obstacle(request) or _has_own_prefill(request):
            return Prefill()
        return Prefill(self._reasoning.rstrip(), "", tokens, tokens)

    def continued(self, request: Request) -> Json:
        """The body that asks for the rest of the reply. The daemon puts any reasoning into its engine's form."""
        body, prefill = dict(request.body), self.prefill(request)
        if not prefill.tokens:
            return body
        for fields, used in (
            ((*LENGTH_FIELDS, "min_tokens"), prefill.tokens),
            (_REASONING_BUDGETS, prefill.reasoning_tokens),
        ):
            body |= {f: max(0, body[f] - used) for f in fields if isinstance(body.get(f), int) and body[f] > 0}
        if request.kind == "completion":
            return {**body, "prompt": body["prompt"] + prefill.answer}
        *earlier, last = body["messages"]
        if last["role"] == "assistant":
            messages = [*earlier, {**last, "content": last["content"] + prefill.answer}]
        else:
            reasoning = {"reasoning_content": prefill.reasoning} if prefill.reasoning else {}
            messages = [*earlier, last, {"role": "assistant", "content": prefill.answer, **reasoning}]
        return {**body, "messages": messages, "continue_final_message": True, "add_generation_prompt": False}

    def length_reached(self, request: Request) -> bytes:
        """The closing event of a reply that had used up `max_tokens` when it broke off."""
        nothing: Json = {"delta": {}} if request.kind == "chat" else {"text": ""}
        return sse.event({**self._head, "choices": [{"index": 0, **nothing, "finish_reason": "length"}]})

    def _read(self) -> None:
        unread, self._unread, self._unread_bytes, self._unread_events = self._unread, [], 0, 0
        if count := self._count:
            self._read_runs(unread[: self._counted_runs])
            self._count, self._tokens, unread = None, count.generated, unread[self._counted_runs :]
            self._reasoning_tokens = count.reasoning or self._reasoning_tokens
        self._read_runs(unread)

    def _read_runs(self, runs: list[bytes]) -> None:
        if not runs:
            return
        texts, thoughts = [self._text], [self._reasoning]
        try:
            for chunk in sse.chunks(b"".join(runs)):
                self._head = self._head or {k: chunk[k] for k in ("id", "object", "created", "model") if k in chunk}
                for choice in chunk.get("choices") or ():
                    self._read_choice(choice, texts, thoughts)
            self._text, self._reasoning = "".join(texts), "".join(thoughts)
        except (MalformedOutput, AttributeError, TypeError):
            self._obstacle = "the backend sent a malformed event"
        if len(self._text) + len(self._reasoning) > MAX_KEPT_CHARACTERS:
            self._obstacle, self._text, self._reasoning = "it is longer than a million characters", "", ""

    def _read_choice(self, choice: Json, texts: list[str], thoughts: list[str]) -> None:
        delta = choice.get("delta") or {}
        text: str = choice.get("text") or delta.get("content") or ""
        if thought := delta.get("reasoning_content") or delta.get("reasoning") or "":
            thoughts.append(thought)
            self._reasoning_tokens += 1
            self.reasoning_fields = self.reasoning_fields or tuple(filter(delta.get, _REASONING_FIELDS))
            if any(map(str.strip, texts)):
                self._obstacle = "its reasoning and its answer alternate"
        if other := not delta.keys() <= _TEXT_FIELDS and any(delta[key] for key in delta.keys() - _TEXT_FIELDS):
            self._obstacle = "a tool call was under way"
        if text:
            texts.append(text)
        if text or thought or other:
            self._tokens += 1
            self._blank_tokens = self._blank_tokens + 1 if (thought + text).isspace() else 0
        if choice.get("finish_reason"):
            self._finished |= {str(choice.get("index"))}


def _has_own_prefill(request: Request) -> bool:
    return request.kind == "chat" and request.body["messages"][-1]["role"] == "assistant"


def is_pausable(request: Request) -> bool:
    """Whether a reply that is continued from its text, at any point, is the same as an undisturbed one."""
    if not request.endpoint.generates_text or request_obstacle(request):
        return False
    if request.kind == "completion" and request.max_tokens is None:
        return False  # the engine's default length, 16 tokens in vLLM, would count from the pause
    return first_not_continuable(request.body) is None

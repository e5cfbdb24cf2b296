"""Joins a later attempt to what the client has already been sent."""

from llm_server.gateway.continuable_fields import first_not_continuable
from llm_server.gateway.continuation import Transcript
from llm_server.protocol import sse
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Request
from llm_server.protocol.usage import Usage


class EchoInDoubt(Exception):
    """A single token came back at the splice: the engine's echo of it, or a next token that starts the same way."""


class _Overlap:
    """What the client has of the answer, or of the reasoning, that the new attempt may send again."""

    def __init__(self, sent: str, prefill: str, echoes: tuple[str, ...], is_one_token: bool) -> None:
        self._echoes = echoes if prefill else ()
        self._is_one_token = is_one_token
        self.expected = sent[len(prefill) :]  # the model has to write this again
        self.repeated = ""

    @property
    def is_past(self) -> bool:
        return not self._echoes and not self.expected

    def trim(self, text: str) -> str:
        """An echo comes first and in one piece, so it is longer than any one token that it holds."""
        echo, self._echoes = next(filter(text.startswith, self._echoes), ""), ()
        if echo and self._is_one_token:
            raise EchoInDoubt
        text = text[len(echo) :]
        same = min(len(text), len(self.expected))
        same = next((index for index in range(same) if text[index] != self.expected[index]), same)
        self.repeated += text[:same]
        text, self.expected = text[same:], self.expected[same:]
        if text and self.expected.isspace():
            self.expected = ""  # it chose other whitespace this time, which changes no word
        return text


class Splice:
    """Trims from the start of a later attempt what the client has: the role, an echoed prefill, text written again."""

    def __init__(self, transcript: Transcript, request: Request) -> None:
        self._transcript = transcript
        self._request = request
        self._prefill = prefill = transcript.prefill(request)
        echoes: tuple[str, ...] = ()
        if prefill.answer and request.kind == "chat":
            last = request.body["messages"][-1]
            whole = last["content"] + prefill.answer if last["role"] == "assistant" else prefill.answer
            echoes = (whole, whole.lstrip(), prefill.answer)
        self._answer = _Overlap(transcript.text, prefill.answer, echoes, prefill.tokens == 1)
        self._reasoning = _Overlap(transcript.reasoning, prefill.reasoning, (prefill.reasoning,), False)
        self._must_answer = bool(transcript.text.strip())  # until it has shown that it does
        self._may_reason = bool(transcript.reasoning) and not self._must_answer

    def trim(self, events: bytes) -> bytes:
        """Raises EchoInDoubt, or ApiError if the new text does not fit the old."""
        is_watching = self._must_answer or self._may_reason or not self._answer.is_past
        if not is_watching and b'"role"' not in events:
            return events
        return b"".join(sse.event(chunk) for chunk in sse.chunks(events) if self._keep(chunk))

    def _keep(self, chunk: Json) -> bool:
        choices = chunk.get("choices")
        if not isinstance(choices, list) or len(choices) != 1 or not isinstance(choices[0], dict):
            return True
        choice = choices[0]
        delta = choice.get("delta")
        if isinstance(delta, dict):
            if not choice.get("index"):
                delta.pop("role", None)
            if self._must_answer or self._may_reason:
                self._trim_reasoning(delta)
            self._trim_answer(delta, "content")
            has_more = any(delta.values())
        else:
            self._trim_answer(choice, "text")
            has_more = bool(choice.get("text"))
        if (has_more or choice.get("finish_reason")) and self._answer.expected.strip():
            raise self._does_not_fit()
        return has_more or bool(choice.get("finish_reason"))

    def _trim_answer(self, part: Json, field: str) -> None:
        if isinstance(text := part.get(field), str) and text:
            part[field] = self._answer.trim(text)
            if not text.isspace():
                self._must_answer = self._may_reason = False

    def _trim_reasoning(self, delta: Json) -> None:
        """Engines have two names for it, and the client keeps the one that it began with."""
        given = [delta.pop(name, None) for name in ("reasoning_content", "reasoning")]
        if not isinstance(text := given[0] or given[1], str) or not (text := self._reasoning.trim(text)):
            return
        if self._must_answer:
            if text.isspace():
                return
            raise self._does_not_fit()
        if self._reasoning.expected:  # it reasons afresh, and has just left the old path
            text, self._reasoning.expected = f"\n\n{self._reasoning.repeated}{text}", ""
            self._transcript.forget_reasoning()
        delta.update(dict.fromkeys(self._transcript.reasoning_fields, text))

    def count(self, running: Usage) -> None:
        """Passes the engine's count of this attempt on to the transcript, once that has all that was counted."""
        if not self._answer.expected and not (self._may_reason and self._reasoning.expected):
            self._transcript.count(self.whole_usage(running))

    def whole_usage(self, last: Usage) -> Usage:
        """The backend counted the prefill as prompt. An estimate is of the client's own prompt.

        What was cached is as the first attempt found it, since a later one finds what that one has read.
        """
        prefill = self._prefill
        prompt = last.prompt if last.estimated else max(0, last.prompt - prefill.tokens)
        if prefill.reasoning:  # which a template may have dropped
            prompt = self._transcript.prompt_tokens or prompt
        is_counted = last.reasoning or self._transcript.has_reasoning_count
        reasoning = last.reasoning + prefill.reasoning_tokens if is_counted else 0
        first, generated = self._transcript.first_count, last.generated + prefill.tokens
        return Usage(prompt, generated, min(first.cached, prompt), last.estimated, reasoning, first.hidden_cached)

    def _does_not_fit(self) -> ApiError:
        message = "The backend failed. The reply cannot be continued, because the next backend began it differently."
        if field := first_not_continuable(self._request.body):
            message += f" It had to begin again, since the request has {field[:64]!r}. Send the request again."
        return ApiError(502, message, "backend_failed")

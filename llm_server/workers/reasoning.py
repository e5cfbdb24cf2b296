"""Finds out how each model of a backend continues a reply that has reasoning, by trying it on a few tokens."""

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

import gevent
from gevent.lock import Semaphore

from llm_server.backends.base import Adapter
from llm_server.backends.reading import dig, without
from llm_server.backends.reasoning_forms import ReasoningForm, in_its_field, left_out
from llm_server.backends.statuses import TRY_AGAIN
from llm_server.protocol import sse
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import has_media
from llm_server.protocol.usage import Usage
from llm_server.workers.faults import BACKEND_FAULTS
from llm_server.workers.relay import Relay

SECONDS_TO_TRUST_A_NO = 600
_QUESTION = "How many days are there in the first three months of a year? Think it through."
_TOKENS_BEFORE_THE_CUT = 6
_TOKENS_AFTER_THE_CUT = 2


class Forms(NamedTuple):
    """The form that continues a reply at each stage, or None where none works."""

    during_reasoning: ReasoningForm | None = None
    during_answer: ReasoningForm | None = None


class _Sample(NamedTuple):
    reasoning: str = ""
    answer: str = ""
    usage: Usage | None = None


class ReasoningForms:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._found: dict[str, tuple[Forms, float]] = {}  # by model, with the time until which it holds
        self._testing = Semaphore()
        self._not_before: dict[str, float] = {}

    def known(self, model: str) -> Forms | None:
        forms, until = self._found.get(model, (None, 0.0))
        return forms if time.monotonic() < until else None

    def find(self, body: Json) -> Forms:
        """The forms for this request's model. The caller must hold a slot, since the model may have to generate."""
        with self._testing:  # after a crash, many replies arrive at once
            return self.known(body["model"]) or self._find_anew(body)

    def _find_anew(self, body: Json) -> Forms:
        forms = self._test(_question_like(body))
        seconds = float("inf") if all(forms) else SECONDS_TO_TRUST_A_NO
        self._found[body["model"]] = forms, time.monotonic() + seconds
        return forms

    def find_if_possible(self, body: Json, seconds: float) -> None:
        """Finds the forms ahead of need. Nobody waits for them, so a failure only puts the test off."""
        try:
            with gevent.Timeout(seconds, TimeoutError):
                self.find(body)
        except BACKEND_FAULTS:
            self._not_before[body["model"]] = time.monotonic() + SECONDS_TO_TRUST_A_NO

    def is_due(self, model: str) -> bool:
        return self.known(model) is None and time.monotonic() >= self._not_before.get(model, 0)

    def can_resume(self, body: Json) -> bool:
        """Whether a reply to this request is known to go on, wherever it is stopped."""
        forms = self.known(body["model"])
        return forms is not None and all(forms) and (forms.during_reasoning is in_its_field or not has_media(body))

    def resumed(self, body: Json) -> Json | None:
        """A request that ends in a partial reply with reasoning, as this engine must get it. None if it cannot."""
        *messages, reply = body["messages"]
        asked = without(body, "continue_final_message", "add_generation_prompt") | {"messages": messages}
        forms = self.find(body)
        form = forms.during_answer if reply["content"] else forms.during_reasoning
        return form(self._adapter.transport, asked, reply["reasoning_content"], reply["content"]) if form else None

    def _test(self, question: Json) -> Forms:
        start = self._try(lambda: {**question, "max_tokens": _TOKENS_BEFORE_THE_CUT})
        forms = self._adapter.reasoning_forms
        first = next((form for form in forms if self._goes_on_reasoning(form, question, start)), None)
        candidates = dict.fromkeys(filter(None, (first, in_its_field, left_out)))
        return Forms(first, next((form for form in candidates if self._goes_on_answering(form, question)), None))

    def _goes_on_reasoning(self, form: ReasoningForm, question: Json, start: _Sample) -> bool:
        """Whether the form resumes `start` exactly, but for one token that a template may trim.

        The prompt's length shows if it drops the reasoning, closes it or opens it twice.
        """
        if not start.reasoning.strip() or start.answer or start.usage is None:
            return False
        rest = self._continue(form, question, start.reasoning.rstrip(), "")
        trimmed = start.usage.prompt + start.usage.generated - rest.usage.prompt if rest.usage else -1
        return bool(rest.reasoning) and not rest.answer and 0 <= trimmed <= 1

    def _goes_on_answering(self, form: ReasoningForm, question: Json) -> bool:
        rest = self._continue(form, question, "I will add them up.", "The first three months are January, February")
        return bool(rest.answer) and not rest.reasoning

    def _continue(self, form: ReasoningForm, question: Json, reasoning: str, answer: str) -> _Sample:
        short = {**question, "max_tokens": _TOKENS_AFTER_THE_CUT}
        return self._try(lambda: form(self._adapter.transport, short, reasoning, answer))

    def _try(self, request: Callable[[], Json | None]) -> _Sample:
        """What the engine answers, which is empty if it refuses."""
        try:
            return self._sample(body) if (body := request()) else _Sample()
        except MalformedOutput:
            return _Sample()
        except ApiError as error:
            if error.status in TRY_AGAIN:  # which says nothing about the form
                raise
            return _Sample()

    def _sample(self, body: Json) -> _Sample:
        relay = Relay("test", body["model"], 1)
        with contextlib.closing(self._adapter.stream("chat", body)) as stream:
            deltas = [
                dig(chunk, "choices", 0, "delta") or {} for run in stream for chunk in sse.chunks(relay.feed(run))
            ]
        if relay.error:
            raise relay.error
        reasoning = "".join(delta.get("reasoning_content") or delta.get("reasoning") or "" for delta in deltas)
        answer = "".join(delta.get("content") or "" for delta in deltas)
        return _Sample(reasoning, answer, Usage.reported_in(relay.usage_chunk))


def _question_like(body: Json) -> Json:
    """The test's request. It copies only what switched reasoning on, so that no client can spoil it for others."""
    question = {"model": body["model"], "messages": [{"role": "user", "content": _QUESTION}], "temperature": 0}
    switches = {name: True for name in ("enable_thinking", "thinking") if dig(body, "chat_template_kwargs", name)}
    if body.get("reasoning_effort") and not switches:
        question["reasoning_effort"] = "high"
    return question | {"chat_template_kwargs": switches} if switches else question

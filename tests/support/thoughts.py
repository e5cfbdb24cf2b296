"""Hears a streamed reply in the three dialects that tell reasoning from the answer."""

from dataclasses import dataclass, field

from tests.support.clients import events

DIALECTS = ("openai", "anthropic", "responses")


@dataclass
class Thought:
    """Two are equal if a client could not tell them apart."""

    reasoning: str = ""
    answer: str = ""
    tokens: tuple[int, int] | None = None  # of the prompt, and generated
    ending: str | None = None
    error: object = None
    id: str = field(default="", compare=False)


def hear(stack, dialect, question, max_tokens, on_piece=lambda thought: None, **fields):
    messages = [{"role": "user", "content": question}]
    path, body, read = {
        "openai": ("/v1/chat/completions", {"messages": messages, "stream_options": {"include_usage": True}}, _openai),
        "anthropic": ("/v1/messages", {"messages": messages, "thinking": {"type": "adaptive"}}, _anthropic),
        "responses": ("/v1/responses", {"input": question, "reasoning": {"summary": "auto"}}, _responses),
    }[dialect]
    limit = {"max_output_tokens" if dialect == "responses" else "max_tokens": max_tokens}
    response = stack.post(path, body | limit | {"stream": True, "temperature": 0} | fields, stream=True)
    assert response.status_code == 200, response.text
    thought = Thought(id=response.headers["X-Request-Id"])
    for event in events(response):
        if event != "[DONE]":
            read(thought, event)
            on_piece(thought)
    return thought


def _openai(thought, event):
    thought.error = event.get("error")
    for choice in event.get("choices", ()):
        thought.reasoning += choice["delta"].get("reasoning_content") or choice["delta"].get("reasoning") or ""
        thought.answer += choice["delta"].get("content") or ""
        thought.ending = choice["finish_reason"]
    if usage := event.get("usage"):
        thought.tokens = usage["prompt_tokens"], usage["completion_tokens"]


def _anthropic(thought, event):
    delta, thought.error = event.get("delta", {}), event.get("error")
    thought.reasoning += delta.get("thinking", "")
    thought.answer += delta.get("text", "")
    if event["type"] == "message_delta":
        usage, thought.ending = event["usage"], delta["stop_reason"]
        thought.tokens = usage["input_tokens"] + (usage.get("cache_read_input_tokens") or 0), usage["output_tokens"]


def _responses(thought, event):
    if event["type"] == "response.output_text.delta":
        thought.answer += event["delta"]
    elif event["type"].startswith("response.reasoning") and event["type"].endswith(".delta"):
        thought.reasoning += event["delta"]
    elif event["type"] in ("response.completed", "response.incomplete", "response.failed"):
        response = event["response"]
        thought.ending, thought.error = response["status"], response.get("error")
        if usage := response.get("usage"):
            thought.tokens = usage["input_tokens"], usage["output_tokens"]

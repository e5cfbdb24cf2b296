"""Turns a chat request's messages into tokens."""

from typing import Any

from llm_server.engine.chat_template import Message
from llm_server.engine.errors import InvalidRequest
from llm_server.engine.http.bodies import Body, read_flag, read_object
from llm_server.engine.model_card import ModelCard


def chat_tokens(card: ModelCard, body: Body) -> list[int]:
    messages = body.get("messages")
    if not isinstance(messages, list) or not messages:
        raise InvalidRequest("`messages` must be a list of at least one message.", "messages")
    messages = [_read_message(message) for message in messages]
    variables = read_object(body, "chat_template_kwargs")
    continuing = read_flag(body, "continue_final_message", False)
    add_generation_prompt = read_flag(body, "add_generation_prompt", not continuing)
    if continuing and add_generation_prompt:
        raise InvalidRequest("`continue_final_message` needs `add_generation_prompt` false.", "add_generation_prompt")
    if continuing:
        prompt = card.chat_template.render_unfinished(messages, variables)
    else:
        prompt = card.chat_template.render(messages, add_generation_prompt, variables)
    return card.vocabulary.encode(prompt, add_special_tokens=False)  # the template has written them


def _read_message(message: Any) -> Message:
    if not isinstance(message, dict):
        raise InvalidRequest("Each message must be an object with a `role` and `content`.", "messages")
    role = message.get("role")
    if role in ("tool", "function") or message.get("tool_calls") or message.get("function_call"):
        raise InvalidRequest("This engine does not support tool calls.", "messages", "unsupported_parameter")
    if role not in ("system", "developer", "user", "assistant"):
        raise InvalidRequest("A message's `role` must be system, developer, user or assistant.", "messages")
    content = "" if role == "assistant" and message.get("content") is None else _read_content(message.get("content"))
    return {"role": "system" if role == "developer" else role, "content": content}


def _read_content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        if any(part.get("type") != "text" for part in content):
            raise InvalidRequest(
                "This engine reads only text. Leave out images, audio and files.", "messages", "unsupported_parameter"
            )
        if all(isinstance(part.get("text"), str) for part in content):
            return "\n".join(part["text"] for part in content)
    raise InvalidRequest("A message's `content` must be a string or a list of text parts.", "messages")

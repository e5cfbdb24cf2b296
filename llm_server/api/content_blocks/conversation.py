"""Builds chat messages in the plainest form, since that is what every chat template accepts."""

from llm_server.api.content_blocks.call_ids import for_engine
from llm_server.api.content_blocks.reading import whole_characters, whole_characters_in_json
from llm_server.protocol import jsonio
from llm_server.protocol.bounds import MAX_MESSAGES, check_count
from llm_server.protocol.errors import bad_field
from llm_server.protocol.history import notice
from llm_server.protocol.jsonio import Json

Content = list[str | Json]  # texts, and media parts in the OpenAI form


class Conversation:
    """Collects a history into chat messages.

    There is one system message at most, and it is first. The sides take turns, and results follow their calls.
    """

    def __init__(self) -> None:
        self._turns: list[Json] = []
        self._calls: dict[str, tuple[Json, str]] = {}  # the client's id -> the turn that made it, and the engine's id
        self._engine_ids: set[str] = set()

    def add_system(self, content: Content) -> None:
        """Adds instructions. Late ones join the user's turn: templates refuse them, and moving them spoils caches."""
        if content:
            is_late = self._turns and self._turns[-1]["role"] != "system"
            self._turn("user" if is_late else "system")["content"] += content

    def add_user(self, content: Content) -> None:
        self._turn("user")["content"] += content

    def add_assistant(self, content: Content) -> None:
        self._turn("assistant")["content"] += content

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        """Adds a call, whose arguments are JSON text or a value. The engine gets its own id back, if that is free."""
        text = arguments if isinstance(arguments, str) and arguments else jsonio.dumps(arguments or {}).decode()
        choices = (for_engine(call_id), call_id, f"call_{len(self._engine_ids):04}_{len(self._turns)}")
        engine_id = next((choice for choice in choices if choice and choice not in self._engine_ids), choices[-1])
        self._engine_ids.add(engine_id)
        check_count("messages", self._engine_ids, MAX_MESSAGES, "tool calls")  # each gets a message as its result
        function = {"name": name, "arguments": whole_characters_in_json(text)}
        turn = self._turn("assistant")
        turn.setdefault("tool_calls", []).append({"id": engine_id, "type": "function", "function": function})
        self._calls[call_id] = turn, engine_id

    def add_result(self, call_id: str, content: Content) -> None:
        """Adds a call's result. A tool message holds only text and files, so its images follow in a user's turn."""
        if call_id not in self._calls:  # the client trimmed its history, and templates refuse a result alone
            self.add_user(content)
            return
        turn, engine_id = self._calls[call_id]
        texts: Content = [part for part in content if part and (isinstance(part, str) or part["type"] == "file")]
        media: Content = [part for part in content if isinstance(part, dict) and part["type"] != "file"]
        result = turn.setdefault("results", {}).setdefault(engine_id, [])
        result += texts or (["The result is the image that follows."] if media else [])
        if media:
            self.add_user(media)

    def forget_turns(self) -> None:
        """Drops all but the system message."""
        self._turns = [turn for turn in self._turns if turn["role"] == "system"]
        self._calls.clear()

    def messages(self) -> list[Json]:
        turns = self._turns
        return [message for turn in turns for message in (_message(turn), *_results(turn, turn is turns[-1]))]

    def prefilled_chat(self) -> Json:
        """A chat request's fields, for an API in which the model goes on with a final message of its own."""
        messages = self.messages()
        if messages and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        if not messages:
            raise bad_field("messages", "must hold some content")
        if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
        return {"messages": messages}

    def _turn(self, role: str) -> Json:
        if not self._turns or self._turns[-1]["role"] != role or "results" in self._turns[-1]:
            self._turns.append({"role": role, "content": []})
            check_count("messages", self._turns, MAX_MESSAGES, "messages")
        return self._turns[-1]


def _message(turn: Json) -> Json:
    message = {key: value for key, value in turn.items() if key != "results"} | {"content": _joined(turn["content"])}
    if "reasoning" in turn:  # engines read one name or the other
        message["reasoning"] = message["reasoning_content"] = _joined(turn["reasoning"])
    return message


def _results(turn: Json, is_last: bool) -> list[Json]:
    """A tool message for each call, in the calls' order: agents send any order, and many templates show no ids."""
    if is_last and "results" not in turn:
        return []
    results, missing = turn.get("results", {}), [notice("This call has no result")]
    ids = [call["id"] for call in turn.get("tool_calls", ())]
    return [{"role": "tool", "tool_call_id": each, "content": _joined(results.get(each, missing))} for each in ids]


def _joined(content: Content) -> str | list[Json]:
    texts = [part for part in content if isinstance(part, str)]
    if len(texts) == len(content):
        return whole_characters("\n\n".join(filter(None, texts)))
    return [{"type": "text", "text": whole_characters(part)} if isinstance(part, str) else part for part in content]

"""Where other servers depart from OpenAI's API: what they want in a history, and what they send in a reply."""

import contextlib
import hashlib
import itertools
import re
import secrets
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from llm_server.backends.reading import dig, logprobs_as_lists, positive, without
from llm_server.protocol import jsonio, sse
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.runtime.recent import put_latest

MOST_SIGNATURES, LONGEST_SIGNATURE = 2048, 2**15
_SHORTEST_UNIQUE_ID = 16
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}  # Gemini's own word for that
_MISTRALS_ID = re.compile("[A-Za-z0-9]{9}")
_MAY_DIFFER = re.compile(
    rb'"(?:content"\s*:\s*\[|tool_calls"\s*:\s*\[|choices"\s*:\s*\[\]|object"\s*:\s*""|usage"\s*:\s*\{|model_length")'
)


def _calls(message: Json) -> list[Json]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) and all(isinstance(call, dict) for call in calls) else []


def _with_calls(messages: list[Json], change: Callable[[Json], Json]) -> list[Json]:
    """Changes each call of a history. Its result follows it to a new id."""
    changed, ids = [], {}
    for message in messages:
        if calls := _calls(message):
            message = message | {"tool_calls": list(map(change, calls))}
            ids = {str(old.get("id")): new.get("id") for old, new in zip(calls, message["tool_calls"], strict=True)}
        elif (call_id := str(message.get("tool_call_id"))) in ids:
            message = message | {"tool_call_id": ids[call_id]}
        changed.append(message)
    return changed


def with_mistrals_ids(messages: list[Json]) -> list[Json]:
    def renamed(call: Json) -> Json:
        given = str(call.get("id"))
        digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()
        return call if _MISTRALS_ID.fullmatch(given) else call | {"id": digest[:9]}

    return _with_calls(messages, renamed)


def with_answered_results(messages: list[Json]) -> list[Json]:
    """Mistral lets no user speak straight after a tool."""
    joined: list[Json] = []
    for message in messages:
        if message["role"] == "user" and joined and joined[-1]["role"] == "tool":
            joined.append({"role": "assistant", "content": "Done."})
        joined.append(message)
    return joined


def with_prefix_mark(messages: list[Json]) -> list[Json]:
    """Mistral goes on with a final message of its own only if that is marked."""
    *earlier, last = messages
    return [*earlier, last | {"prefix": True}] if last["role"] == "assistant" else messages


def with_signatures_waived(messages: list[Json]) -> list[Json]:
    """Gemini wants one on each turn's first call, though another model may have made that."""

    def waived(message: Json) -> Json:
        if not (calls := _calls(message)) or calls[0].get("extra_content"):
            return message
        return message | {"tool_calls": [calls[0] | {"extra_content": _NO_SIGNATURE}, *calls[1:]]}

    return list(map(waived, messages))


def without_in_messages(messages: list[Json], *fields: str) -> list[Json]:
    return [without(message, *fields) for message in messages]


class Signatures:
    """The signatures on Gemini's latest calls. Most clients, and every API but OpenAI's chat, send none back."""

    def __init__(self) -> None:
        self._by_id: dict[str, Json] = {}

    def keep(self, call: Json) -> None:
        """Gives the call an id that nobody can guess, unless it has one: a signature holds the model's thoughts."""
        if len(jsonio.dumps(call["extra_content"])) <= LONGEST_SIGNATURE:
            kept = {"id": call["id"], "extra_content": call["extra_content"]}
            call["id"] = call["id"] if len(call["id"]) >= _SHORTEST_UNIQUE_ID else new_call_id()
            put_latest(self._by_id, call["id"], kept, MOST_SIGNATURES)

    def restore(self, body: Json) -> None:
        if self._by_id and body.get("messages"):
            body["messages"] = _with_calls(
                body["messages"], lambda call: call | self._by_id.get(str(call.get("id")), {})
            )


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class Mends(NamedTuple):
    """What one request's reply is known to need."""

    prefill: str = ""  # which it repeats
    logprobs: bool = False  # which have a chat's shape in a completion


class ReplyReader:
    """Gives one reply OpenAI's shape. What is malformed passes as it is, for the relay to judge."""

    def __init__(self, signatures: Signatures, mends: Mends) -> None:
        self._signatures = signatures
        self._mends = mends
        self._lengths: Counter[str] = Counter()  # of each choice's text so far
        self._calls: dict[str, list[str]] = {}  # the ids of each choice's calls, as they were given
        self._places: dict[tuple[str, str], int] = {}  # by choice and given index

    def events(self, events: bytes) -> bytes:
        if not (self._calls or any(self._mends) or _MAY_DIFFER.search(events)):
            return events
        return b"".join(map(self._event, sse.split(events)))

    def _event(self, data: bytes) -> bytes:
        if (chunk := jsonio.object_or_none(data)) is None:
            return b"data: %b\n\n" % data
        if chunk.get("object") == "" and not (chunk.get("usage") or dig(chunk, "choices", 0, "finish_reason")):
            return b""  # Azure's notes on its filters, on which clients stumble
        return sse.event(self.whole(chunk))

    def whole(self, reply: Json) -> Json:
        """Changes a plain reply, or an event, in place."""
        for choice in reply["choices"] if isinstance(reply.get("choices"), list) else ():
            if isinstance(choice, dict):
                self._read_choice(choice)
        prompt, written, total = (dig(reply, "usage", f"{name}_tokens") for name in ("prompt", "completion", "total"))
        if positive(prompt) and positive(total) and total - prompt > (written := positive(written) or 0):
            # Gemini and xAI count reasoning only in the total.
            details = {"reasoning_tokens": total - prompt - written}
            reply["usage"] |= {"completion_tokens": total - prompt, "completion_tokens_details": details}
        return reply

    def _read_choice(self, choice: Json) -> None:
        message, number = choice.get("delta") or choice.get("message"), str(choice.get("index"))
        if isinstance(message, dict):
            if isinstance(parts := message.get("content"), list):  # Mistral's
                message["content"] = text_of(parts)
                if thought := "".join(text_of(dig(part, "thinking")) for part in parts):
                    message["reasoning_content"] = thought
            if self._mends.prefill and isinstance(text := message.get("content"), str):
                due = self._mends.prefill[self._lengths[number] :][: len(text)]
                self._lengths[number] += len(text) if text.startswith(due) else len(self._mends.prefill)
                message["content"] = text.removeprefix(due)
            for call in _calls(message):
                self._read_call(call, number, is_piece="delta" in choice)
        if self._mends.logprobs:
            self._read_logprobs(choice.get("logprobs"), number)
        if choice.get("finish_reason") == "model_length":
            choice["finish_reason"] = "length"
        elif choice.get("finish_reason") == "stop" and number in self._calls:
            choice["finish_reason"] = "tool_calls"

    def _read_logprobs(self, logprobs: Any, choice: str) -> None:
        """Keeps the entries too, since llama.cpp's own clients read their ids."""
        with contextlib.suppress(AttributeError, LookupError, TypeError):  # there are none, or they are probabilities
            logprobs |= logprobs_as_lists(logprobs["content"])
            offsets = list(itertools.accumulate(map(len, logprobs["tokens"]), initial=self._lengths[choice]))
            self._lengths[choice], logprobs["text_offset"] = offsets[-1], offsets[:-1]

    def _read_call(self, call: Json, choice: str, is_piece: bool) -> None:
        """Gemini's calls have no index, or all the same one, and some have no id."""
        ids, given, key = self._calls.setdefault(choice, []), call.get("id") or "", (choice, str(call.get("index")))
        is_another = dig(call, "function", "name") and (given not in ids if given else call.get("index") is None)
        if is_another or not is_piece or key not in self._places:
            self._places[key] = len(ids)
            ids.append(given)
            call |= {"id": str(given) or new_call_id(), "type": call.get("type") or "function"}
            if call.get("extra_content"):
                self._signatures.keep(call)
        if is_piece:
            call["index"] = self._places[key]


def text_of(parts: object) -> str:
    if not isinstance(parts, list):
        return parts if isinstance(parts, str) else ""
    return "".join(text for part in parts if isinstance(text := dig(part, "text"), str))


def read_tgis_error(error: ApiError) -> ApiError:
    """Gives it the status that other engines would. In a stream, every one of TGI's says 422."""
    if error.message.startswith("Model is overloaded"):
        return ApiError(429, error.message, "backend_overloaded")
    if error.status == 424 or error.message.startswith(("Request failed during generation", "Incomplete generation")):
        return ApiError(500, error.message, "backend_error")  # a shard has failed, and its health says for how long
    if error.message.startswith(("Input validation error", "Template error", "Tool error")):
        return ApiError(422, error.message, error.code, original=error.original)
    return error

"""A client for each dialect, reduced to what the failure tests ask: which text came, and how did it end?"""

import contextlib
import http.client
import json
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from tests.failures.stories import PROMPT_TOKENS

PATIENCE_SECONDS = 60
PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "anthropic": "/v1/messages",
    "responses": "/v1/responses",
    "kobold": "/api/extra/generate/stream",
    "websocket": "/api/v1/stream",
    "ollama": "/api/chat",
    "fastchat": "/worker_generate_stream",
    "llama.cpp": "/completion",
}
DIALECTS = tuple(PATHS)
REASONING_DIALECTS = ("chat", "anthropic", "responses", "ollama")
_PLAIN_PATHS = {"kobold": "/api/v1/generate", "fastchat": "/worker_generate"}


class Leave(Exception):
    """Raised from `on_text` to hang up."""


@dataclass
class Heard:
    dialect: str
    is_stream: bool
    text: str = ""
    reasoning: str = ""
    endings: list = field(default_factory=list)  # "finish" or "error", each time that the reply claimed to end
    lost: str = ""  # "left", "cut" or "hung", if the connection ended before the HTTP response did
    error: object = None
    status: int | None = None
    headers: dict = field(default_factory=dict)
    ids: set = field(default_factory=set)
    openings: int = 0  # role chunks, or the dialect's first event
    usage: tuple | None = None
    longest_silence: float = 0.0  # between two pieces of text

    def flaws(self, story):
        """What is wrong with it as a whole reply."""
        expected = {"text": story.text, "reasoning": story.reasoning, "endings": ["finish"], "lost": ""}
        if self.dialect not in ("kobold", "websocket"):
            expected["usage"] = (PROMPT_TOKENS, story.tokens)
            if self.is_stream:
                expected["openings"] = int(self.dialect in ("chat", "anthropic", "responses"))
        flaws = {name: getattr(self, name) for name, value in expected.items() if getattr(self, name) != value}
        return flaws | ({"ids": self.ids} if len(self.ids) > 1 else {}) | ({"error": self.error} if self.error else {})

    def fail(self, error):
        self.error = error
        self.endings.append("error")


def listen(url, story, dialect="chat", stream=True, on_text=lambda heard: None, key=None, user=None, **fields):
    heard = Heard(dialect, stream or dialect == "websocket")
    headers = ({"Authorization": f"Bearer {key}"} if key else {}) | ({"X-OpenWebUI-User-Id": user} if user else {})
    source = _frames if dialect == "websocket" else _events
    read, last_text = _READERS[dialect], None
    try:
        with contextlib.closing(source(url, _body(story, dialect, stream) | fields, headers, heard)) as events:
            for event in events:
                if text := read(event, heard):
                    now = time.monotonic()
                    heard.longest_silence, last_text = max(heard.longest_silence, now - (last_text or now)), now
                    heard.text += text
                    on_text(heard)
    except Leave:
        heard.lost = "left"
    except TimeoutError:
        heard.lost = "hung"
    except (OSError, EOFError, http.client.HTTPException, WebSocketException):
        heard.lost = "cut"
    return heard


def _body(story, dialect, stream):
    messages = [{"role": "user", "content": story.prompt}]
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    thinking = {"thinking": {"type": "adaptive"}} if story.thoughts else {}
    return {
        "chat": {"messages": messages, "max_tokens": story.tokens, **usage},
        "completions": {"prompt": story.prompt, "max_tokens": story.tokens, **usage},
        "anthropic": {"messages": messages, "max_tokens": story.tokens, **thinking},
        "responses": {"input": story.prompt, "max_output_tokens": story.tokens},
        "kobold": {"prompt": story.prompt, "max_length": story.tokens},
        "websocket": {"prompt": story.prompt, "max_new_tokens": story.tokens},
        "ollama": {"messages": messages, "options": {"num_predict": story.tokens}},
        "fastchat": {"prompt": story.prompt, "max_new_tokens": story.tokens, "echo": False},
        "llama.cpp": {"prompt": story.prompt, "n_predict": story.tokens},
    }[dialect] | {"model": "m", "stream": stream}


def _events(url, body, headers, heard):
    path = (PATHS if heard.is_stream else PATHS | _PLAIN_PATHS)[heard.dialect]
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE_SECONDS)) as connection:
        connection.request("POST", path, json.dumps(body), headers)
        response, unread = connection.getresponse(), b""
        heard.status, heard.headers = response.status, {name.lower(): value for name, value in response.getheaders()}
        deadline = time.monotonic() + 2 * PATIENCE_SECONDS  # keep-alives would hide a hang for ever
        if response.status != 200:
            heard.fail(json.loads(response.read().rstrip(b"\0")))
        elif not heard.is_stream:
            yield json.loads(response.read())
        while piece := response.read1():
            if time.monotonic() > deadline:
                raise TimeoutError
            *lines, unread = (unread + piece).replace(b"\0", b"\n").split(b"\n")  # FastChat's frames end in a null
            yield from (json.loads(data) for line in lines if (data := line.removeprefix(b"data: ")).startswith(b"{"))


def _frames(url, body, headers, heard):
    address = url.replace("http", "ws") + PATHS["websocket"]
    options = {"proxy": None, "open_timeout": PATIENCE_SECONDS, "ping_interval": None, "close_timeout": 1}
    with connect(address, additional_headers=headers, **options) as socket:
        socket.send(json.dumps(body))
        while not heard.endings:
            yield json.loads(socket.recv(PATIENCE_SECONDS))


def _read_openai(event, heard):
    if "error" in event:
        return heard.fail(event["error"])
    heard.ids.add(event["id"])
    if usage := event.get("usage"):
        heard.usage = usage["prompt_tokens"], usage["completion_tokens"]
    choice = (event["choices"] or [{}])[0]
    part = choice.get("delta") or choice.get("message") or {}
    heard.openings += "role" in part
    heard.reasoning += part.get("reasoning_content") or ""
    heard.endings += ["finish"] * bool(choice.get("finish_reason"))
    return choice.get("text") or part.get("content")


def _read_anthropic(event, heard):
    if event["type"] == "error":
        return heard.fail(event["error"])
    if usage := event.get("usage"):
        heard.usage = usage["input_tokens"], usage["output_tokens"]
    heard.openings += event["type"] == "message_start"
    heard.endings += ["finish"] * (event["type"] in ("message", "message_stop"))
    parts = event.get("content") or [event.get("delta", {})]
    heard.reasoning += "".join(part.get("thinking", "") for part in parts)
    return "".join(part.get("text", "") for part in parts)


def _read_responses(event, heard):
    response = event.get("response", {}) if heard.is_stream else event
    heard.openings += event.get("type") == "response.created"
    heard.ids |= {response["id"]} if response else set()
    if response.get("error"):
        heard.fail(response["error"])
    elif response.get("status") in ("completed", "incomplete"):
        heard.endings.append("finish")
        heard.usage = response["usage"]["input_tokens"], response["usage"]["output_tokens"]
    if heard.is_stream:
        heard.reasoning += event.get("delta", "") if event["type"].startswith("response.reasoning") else ""
        return event["type"] == "response.output_text.delta" and event["delta"]
    heard.reasoning = text_of_response(response, "reasoning")
    return text_of_response(response)


def text_of_response(response, kind="message"):
    items = [item for item in response["output"] if item["type"] == kind]
    return "".join(part["text"] for item in items for part in item.get("content") or item.get("summary", ()))


def _read_kobold(event, heard):
    if "error" in event:
        return heard.fail(event["error"])
    result = event if heard.is_stream else event["results"][0]
    heard.endings += ["finish"] * bool(result["finish_reason"])
    return result["token" if heard.is_stream else "text"]


def _read_websocket(frame, heard):
    if "error" in frame:
        heard.status = frame["status"]
        return heard.fail(frame)
    heard.endings += ["finish"] * (frame["event"] == "stream_end")
    return frame.get("text")


def _read_ollama(line, heard):
    if "error" in line:
        return heard.fail(line["error"])
    if line["done"]:
        heard.endings.append("finish")
        heard.usage = line["prompt_eval_count"], line["eval_count"]
    heard.reasoning += line["message"].get("thinking", "")
    return line["message"]["content"]


def _read_fastchat(frame, heard):
    """Each frame has the whole text so far. Most failures come with the status 200."""
    if frame["error_code"]:
        return heard.fail(frame)
    if frame["finish_reason"]:
        heard.endings.append("finish")
        heard.usage = frame["usage"]["prompt_tokens"], frame["usage"]["completion_tokens"]
    return frame["text"].removeprefix(heard.text)


def _read_llama_cpp(event, heard):
    if "error" in event:
        return heard.fail(event["error"])
    if event["stop"]:
        heard.endings.append("finish")
        heard.usage = event["tokens_evaluated"], event["tokens_predicted"]
    return event["content"]


_READERS = {
    "chat": _read_openai,
    "completions": _read_openai,
    "anthropic": _read_anthropic,
    "responses": _read_responses,
    "kobold": _read_kobold,
    "websocket": _read_websocket,
    "ollama": _read_ollama,
    "fastchat": _read_fastchat,
    "llama.cpp": _read_llama_cpp,
}

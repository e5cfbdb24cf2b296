"""Replies that differ for every request and can be checked word by word, and an engine that tells them."""

import collections
import itertools
import secrets
import threading
from dataclasses import dataclass, field

from tests.support.scripted import ScriptedBackend
from tests.support.waiting import wait_until

PROMPT_TOKENS = 7
THOUGHTS_IN_A_TRIAL = 20  # for the question with which a daemon finds out how a model resumes its reasoning
SECRET = "hush"  # in every prompt and every word, so that a log can be searched for either


@dataclass(frozen=True)
class Story:
    tokens: int = 12
    name: str = field(default_factory=lambda: secrets.token_hex(6))
    thoughts: int = 0  # how many of its first tokens are reasoning. Only a chat can have any

    @property
    def prompt(self):
        return f"{SECRET}-{self.name}{'?' * self.thoughts}:"

    @property
    def words(self):
        return [word(self.name, number) for number in range(self.tokens)]

    @property
    def text(self):
        return "".join(self.words[self.thoughts :])

    @property
    def reasoning(self):
        return "".join(self.words[: self.thoughts])


def word(name, number):
    return f" {SECRET}{name[:4]}é{number}"


def read_call(call):
    """The story's name, and the partial reply that the engine was given."""
    name, _, partial = call.text.removeprefix(f"{SECRET}-").partition(":")
    if call.is_chat and (last := call.body["messages"][-1])["role"] == "assistant":
        partial = last["content"] if call.body.get("continue_final_message") else "a new turn"
    return name.rstrip("?"), partial


class Engine(ScriptedBackend):
    """Tells the story that a prompt names, from where a partial reply stops. A wrong partial reply spoils it."""

    def __init__(self, echoes=False, pace=0.0, **options):
        super().__init__(**options)
        self.echoes, self.pace = echoes, pace

    def forget(self):
        super().forget()
        self.script = self.tell
        self.before_token = lambda call, number: None
        self.routes["/v1/chat/completions/render"] = lambda call: call.json({}, 404)

    def tell(self, call):
        name, partial = read_call(call)
        reasoned = call.body["messages"][-1].get("reasoning_content", "") if call.is_chat else ""
        start = len((reasoned + partial).split())
        name, thoughts = (
            (name, call.text.count("?")) if call.text.startswith(SECRET) else ("trial", THOUGHTS_IN_A_TRIAL)
        )
        answer_start = min(thoughts, start) if partial else thoughts
        words = [word(name, number) for number in range(start + call.body["max_tokens"])]
        if "".join(words[:start]) != reasoned + partial:
            words = [" spoilt"] * len(words)
        is_stream = call.body.get("stream")
        if is_stream and call.is_chat:
            call.send("", role="assistant")
        for number in range(start, len(words)):
            self.before_token(call, number)
            call.wait(seconds=self.pace)
            if is_stream and number < answer_start:
                call.send(reasoning_content=words[number])
            elif is_stream:
                call.send((partial if self.echoes and call.is_chat and number == start else "") + words[number])
        if is_stream:
            call.send(finish="length")
            call.send_usage(PROMPT_TOKENS + start, len(words) - start)
            call.end()
        else:
            text, reasoning = "".join(words[max(start, answer_start) :]), "".join(words[start:answer_start])
            message = {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})
            part = {"message": message} if call.is_chat else {"text": text}
            usage = {"prompt_tokens": PROMPT_TOKENS + start, "completion_tokens": len(words) - start}
            call.json({"choices": [{"index": 0, **part, "finish_reason": "length"}], "usage": usage})

    def calls_for(self, story):
        return [call for call in self.calls if call.text.startswith(story.prompt)]


class Gate:
    """Stops every reply on these engines before one token, until it is opened."""

    def __init__(self, engines, token=5):
        self._engines, self._token, self._opened = engines, token, threading.Event()
        self._arrivals = []
        for engine in engines:
            engine.before_token = self._pass

    def _pass(self, call, number):
        if number == self._token and not self._opened.is_set():
            self._arrivals.append(call)
            call.wait(self._opened)

    @property
    def held(self):
        return [call for call in self._arrivals if call.is_open and not call.proxy_has_left]

    def wait_for(self, count):
        wait_until(lambda: len(self.held) == count, f"{count} replies to be under way", 40)

    def open(self):
        self._opened.set()


def break_once(engines, *tokens):
    """Each story's connection breaks before each of these tokens, the first time that it gets there."""
    visits = collections.defaultdict(itertools.count)

    def before_token(call, number):
        if number in tokens and next(visits[read_call(call)[0], number]) == 0:
            crash(call)

    for engine in engines:
        engine.before_token = before_token


def crash(call):
    call.reset()
    raise ConnectionResetError

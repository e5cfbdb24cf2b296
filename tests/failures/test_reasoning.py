"""Replies with reasoning, on scripted engines that read a partial reply as the real ones were seen to."""

import json
import threading

import pytest

from tests.support.clients import events
from tests.support.scripted import ScriptedBackend, counting
from tests.support.thoughts import DIALECTS, hear
from tests.support.waiting import wait_until

THOUGHTS, WORDS = 10, 6
REASONING, ANSWER = counting(THOUGHTS), counting(WORDS, THOUGHTS)
SCRIPT = [*(f" {n}" for n in range(THOUGHTS)), "</think>", *(f" {n}" for n in range(THOUGHTS, THOUGHTS + WORDS))]
PROMPT = [0] * 7


class Reasoner(ScriptedBackend):
    """It counts to 9 as reasoning, closes the block, and counts on as its answer."""

    def __init__(self, model, owner):
        self.owner, self.field = owner, "reasoning" if owner == "vllm" else "reasoning_content"
        super().__init__((model,), owner)

    def forget(self):
        super().forget()
        self.script, self.cuts, self.before_token = self.reply, [], lambda call, position: None
        rendered = ({"detail": "Not Found"}, 404) if self.listing[0]["id"] == "old-vllm" else ({"token_ids": PROMPT},)
        self.routes["/v1/chat/completions/render"] = lambda call: call.json(*rendered)
        self.routes["/tokenize"] = self.tokenize

    def tokenize(self, call):
        if call in self.gets:
            return call.json({"detail": "Method Not Allowed"}, 405)
        return call.json({"tokens": self.tokens(call.body["prompt"])})

    def tokens(self, text):
        return [
            1 + (word == "</think>") for word in text.replace("</think>", " </think> ").replace("<think>", "< ").split()
        ]

    def written(self, body):
        """The tokens of the reply that its prompt holds."""
        last = body["messages"][-1]
        if ids := body.get("kv_transfer_params", {}).get("prompt_token_ids"):
            return ids[len(PROMPT) :]
        if last["role"] != "assistant":
            return []
        if self.owner == "sglang":
            return self.tokens(last["content"])
        is_closed = last["content"] or self.owner == "vllm"
        return self.tokens(last.get("reasoning_content", "") + ("</think>" if is_closed else "") + last["content"])

    def reply(self, call):
        written, is_ours = self.written(call.body), call.text == "go"
        cut = self.cuts.pop(0) if self.cuts and is_ours else None
        is_answering, rest = 2 in written, SCRIPT[len(written) :][: call.body["max_tokens"]]
        if not is_ours and is_answering:
            rest = [" and", " March"]
        call.send("", role="assistant")
        for position, token in enumerate(rest, len(written)):
            if position == cut:
                return call.end(marker=False)
            self.before_token(call, position)
            if token == "</think>":
                is_answering = True
            else:
                self.send(call, {"content" if is_answering else self.field: token}, written, position)
        call.send(finish="stop")
        call.send_usage(len(PROMPT) + len(written), len(rest))
        return call.end()

    def send(self, call, delta, written, position):
        prompt, generated = len(PROMPT) + len(written), position + 1 - len(written)
        count = {"usage": {"prompt_tokens": prompt, "completion_tokens": generated}}
        if self.owner == "llamacpp":
            count = {"timings": {"cache_n": 2, "prompt_n": prompt - 2, "predicted_n": generated}}
        event = {"id": "theirs", "model": "theirs", "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        call.write(b"data: %b\n\n" % json.dumps(event | count, separators=(",", ":")).encode())


OWNERS = {"llama.cpp": "llamacpp", "sglang": "sglang", "vllm": "vllm", "old-vllm": "vllm", "unknown": "someone"}


@pytest.fixture(scope="module")
def _cluster(module_rig):
    engines = {model: Reasoner(model, owner).start() for model, owner in OWNERS.items()}
    keys = [{"name": "urgent", "key": "urgent-key", "priority": 5}]
    yield module_rig.stack(*engines.values(), slots=1, keys=keys, auth_required=False), engines
    for engine in engines.values():
        engine.stop()


@pytest.fixture
def engines(_cluster):
    for engine in _cluster[1].values():
        engine.forget()
    return _cluster[1]


@pytest.fixture
def proxy(_cluster, engines):
    yield _cluster[0].wait_ready()
    _cluster[0].wait_idle()


def ask(proxy, model, dialect="openai", **fields):
    return hear(proxy, dialect, "go", 100, model=model, **fields)


def starts(engine):
    """Where in the reply each of the client's attempts began."""
    return [len(engine.written(call.body)) for call in engine.calls if call.text == "go"]


@pytest.mark.parametrize("cuts", [[4], [THOUGHTS], [13], [3, 7, 14]], ids=str)
@pytest.mark.parametrize("model", ["llama.cpp", "sglang", "vllm"])
def test_it_goes_on_where_it_broke(proxy, engines, model, cuts):
    engines[model].cuts = list(cuts)
    thought = ask(proxy, model)
    assert (thought.reasoning, thought.answer, thought.tokens) == (REASONING, ANSWER, (7, len(SCRIPT)))
    assert starts(engines[model]) == [0, *cuts]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("model", ["old-vllm", "unknown"])
def test_where_no_form_works_it_reasons_afresh_and_nothing_is_repeated(proxy, engines, model, dialect):
    engines[model].cuts = [4]
    thought = ask(proxy, model, dialect)
    assert (thought.reasoning, thought.answer, thought.tokens) == (REASONING, ANSWER, (7, len(SCRIPT)))
    assert starts(engines[model]) == [0, 0]


def test_fresh_reasoning_that_differs_follows_the_old_in_a_new_paragraph(proxy, engines):
    engine = engines["unknown"]

    def differently(call):
        engine.script = engine.reply
        for text in (" 0", " 1", " or"):
            call.send(reasoning=text)
        call.end(marker=False)

    engine.script = differently
    deltas = [
        choice["delta"]
        for chunk in list(events(proxy.chat("go", model="unknown", max_tokens=99, stream=True)))[:-1]
        for choice in chunk["choices"]
    ]
    assert "".join(delta.get("reasoning", "") for delta in deltas) == f" 0 1 or\n\n{REASONING}"  # under its first name
    assert "".join(delta.get("content", "") for delta in deltas) == ANSWER


def test_a_constrained_reply_reasons_afresh(proxy, engines):
    engines["llama.cpp"].cuts = [4]
    assert ask(proxy, "llama.cpp", response_format={"type": "json_object"}).answer == ANSWER
    assert starts(engines["llama.cpp"]) == [0, 0]


def test_an_older_vllm_goes_on_once_the_answer_has_begun(proxy, engines):
    engines["old-vllm"].cuts = [13]
    assert ask(proxy, "old-vllm").answer == ANSWER
    assert starts(engines["old-vllm"]) == [0, 13]


def test_the_budget_for_reasoning_shrinks_by_what_was_used(proxy, engines):
    engines["vllm"].cuts = [4]
    ask(proxy, "vllm", thinking_budget_tokens=50)
    assert [call.body["thinking_token_budget"] for call in engines["vllm"].calls if call.text == "go"] == [50, 46]


def test_an_answer_never_goes_on_as_reasoning(proxy, engines):
    engine = engines["sglang"]

    def answers_at_once(call):
        engine.script = engine.reply  # which reads the partial answer as reasoning
        call.send(" 0")
        call.send(" 1")
        call.end(marker=False)

    engine.script = answers_at_once
    thought = ask(proxy, "sglang")
    assert (thought.reasoning, thought.answer, thought.error["code"]) == ("", " 0 1", "backend_failed")


@pytest.mark.parametrize("position", [5, 14], ids=["reasoning", "answer"])
def test_a_reply_with_reasoning_is_paused(proxy, engines, background, position):
    engine, has_arrived = engines["sglang"], threading.Event()
    ask(proxy, "sglang")  # after which its forms are known
    proxy.wait_idle()
    engine.calls.clear()

    def hold(call, now):
        if now == position and not has_arrived.is_set():
            has_arrived.set()
            call.wait()

    engine.before_token = hold
    paused = background(ask, proxy, "sglang")
    wait_until(has_arrived.is_set)
    assert proxy.chat("now", key="urgent-key", model="sglang", max_tokens=2, stream=True).text
    assert (paused.result().reasoning, paused.result().answer) == (REASONING, ANSWER)
    assert starts(engine) == [0, position]

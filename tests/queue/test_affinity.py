"""Conversations return to the backend that has their prefix."""

import collections
import contextlib
import threading

import pytest

from llm_server.gateway.prompt_size import prefix_hashes, read_prompt
from llm_server.protocol.request import check_request
from llm_server.queue import redis_keys
from tests.support.real_engines import llama_server
from tests.support.waiting import wait_until

SYSTEM = "Everyone shares this system prompt. " * 150


@pytest.fixture(scope="module")
def cluster(module_rig):
    backends = [module_rig.backend() for _ in range(3)]
    stack = module_rig.stack(*backends, slots=1, scheduler={"warm_wait": 1.5})
    return stack, backends


def say(stack, turns, as_chat=True, system=SYSTEM, **fields):
    if not as_chat:
        return stack.post("/v1/completions", {"prompt": "\n".join([system, *turns]), **fields})
    messages = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
    return stack.post(
        "/v1/chat/completions", {"messages": [{"role": "system", "content": system}, *messages], **fields}
    )


def served_by(cluster, *arguments, **options):
    stack, backends = cluster
    before = [len(backend.calls) for backend in backends]
    assert say(stack, *arguments, **options).ok
    return next(index for index, backend in enumerate(backends) if len(backend.calls) > before[index])


@pytest.mark.parametrize("as_chat", [True, False])
def test_new_conversations_spread_and_each_then_stays(cluster, as_chat):
    conversations = [
        [f"Conversation {number} begins with a secret, and goes on for some words."] for number in range(13)
    ]
    homes = [served_by(cluster, turns, as_chat) for turns in conversations]
    assert max(collections.Counter(homes).values()) <= (5 if as_chat else 7)
    for turn in range(4):
        for turns, home in zip(conversations, homes, strict=True):
            turns += [f"Reply {turn}, which is of an ordinary length.", "And then?"]
            assert served_by(cluster, turns, as_chat) == home
    stored = wait_until(lambda: cluster[0].redis.client.xrange(redis_keys.SAVED_PREFIXES), "the prefixes to be saved")
    assert b"secret" not in repr(stored).encode()


def test_questions_about_a_pasted_document_go_where_the_document_is(cluster):
    documents = [f"Document {number}. " * 800 for number in range(9)]
    homes = [served_by(cluster, [document + "What is it?"], system="") for document in documents]
    assert len(set(homes)) == 3
    for question in ("Why?", "How, and when?", "Who?", "Is that so?"):
        assert [served_by(cluster, [document + question], system="") for document in documents] == homes


def test_an_opening_that_everyone_pastes_reaches_every_backend(cluster):
    homes = [served_by(cluster, ["House rules. " * 800 + f"{number}?" * 9], system="") for number in range(45)]
    assert set(homes[-6:]) == {0, 1, 2}


@pytest.mark.parametrize(("messages", "size"), [(1, 8_000_000), (5000, 1000)])
def test_a_prompt_of_any_size_has_a_few_dozen_hashes(messages, size):
    request = check_request("chat", {"messages": [{"role": "user", "content": "x" * size}] * messages}, None, False)
    assert 16 < len(prefix_hashes(request, read_prompt(request), "m")) <= 48


@contextlib.contextmanager
def full_home(cluster, background, system):
    """Gives the backend of a conversation, whose one slot is taken, and an event that frees it."""
    (stack, backends), gate = cluster, threading.Event()
    home = backends[served_by(cluster, ["first"], system=system)]
    home.script = lambda call: (call.wait(gate), call.count())
    blocker = background(say, stack, ["first"], system=system)
    wait_until(lambda: home.open_calls)
    yield home, gate
    gate.set()
    assert blocker.result().ok
    home.forget()
    stack.wait_idle()


def test_a_full_warm_backend_is_waited_for(cluster, background):
    stack, system = cluster[0], SYSTEM * 2
    with full_home(cluster, background, system) as (home, gate):
        follower = background(say, stack, ["first", "reply", "second"], system=system)
        stack.wait_for_waiting(1)
        assert stack.chat("a held request blocks nobody").ok
        gate.set()
        assert follower.result().ok
        assert home.calls[-1].body["messages"][-1]["content"] == "second"


@pytest.mark.parametrize(("system", "waits"), [(SYSTEM * 3, True), ("Short. " * 50, False)], ids=["long", "short"])
def test_a_warm_backend_that_stays_full_is_given_up(cluster, background, system, waits):
    with full_home(cluster, background, system) as (home, _):
        follower = say(cluster[0], ["first", "reply", "second"], system=system)
        assert follower.ok
        assert home.calls[-1].body["messages"][-1]["content"] == "first"
        assert (int(follower.headers["X-Queue-Wait-Ms"]) >= 1500) == waits


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.large
def test_real_engines_report_more_cached_tokens_with_affinity(rig):
    def cached_tokens(affinity, *engines):
        settings = {"scheduler": {"affinity": affinity}, "timeouts": {"lease": 10}, "separate_caches": False}
        stack, total = rig.stack(*engines, **settings), 0
        conversations = [
            [f"{name} {affinity} wrote: " + f"{name} likes the sea. " * 16] for name in ("Ann", "Bo", "Cy")
        ]
        for _ in range(2):
            for turns in conversations:
                reply = say(stack, turns, system="Be brief.", max_tokens=2, temperature=0).json()
                total += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                turns += [reply["choices"][0]["message"]["content"], "Go on."]
        return total

    with llama_server() as first, llama_server() as second:
        with_affinity, without = cached_tokens(True, first, second), cached_tokens(False, first, second)
    print(f"cached prompt tokens: {with_affinity} with affinity, {without} without")
    assert with_affinity > 2 * without

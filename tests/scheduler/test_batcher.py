"""The modelled engine has the cliff that agents meet on a real one."""

import pytest

from llm_server.simulator.batcher import BLOCK_TOKENS, Batcher, Costs, Prompt

COSTS = Costs(step=0.01, read_token=1e-4, loaded_token=1e-5)


def prompt(name, blocks=40, reply_tokens=1):
    return Prompt([(name, number) for number in range(blocks)], blocks * BLOCK_TOKENS + 1, reply_tokens)


def serve(batcher, names):
    """One after another. Returns the blocks that each found, and its time to a first token."""
    found = []
    for second, name in enumerate(names):
        batcher.add(each := prompt(name), 100 * second)
        assert batcher.advance(100 * second + 99) == [each]
        found.append((each.cached // BLOCK_TOKENS, pytest.approx(each.first_token - 100 * second, abs=0.01)))
    return found


def test_sessions_that_take_turns_evict_each_other_from_their_ends():
    assert serve(Batcher(COSTS, 100 * BLOCK_TOKENS), "aba")[-1] == (40, 0.01)
    assert serve(Batcher(COSTS, 100 * BLOCK_TOKENS), "abca")[-1] == (19, 0.55)


def test_what_was_offloaded_comes_back_quickly():
    assert serve(Batcher(COSTS, 100 * BLOCK_TOKENS, 10**6), "abca")[-1] == (40, 0.06)


def test_reading_a_prompt_holds_up_another_reply():
    batcher, reply = Batcher(COSTS, 10**6), prompt("chat", blocks=0, reply_tokens=1000)
    batcher.add(reply, 0)
    batcher.advance(1)
    assert reply.written == pytest.approx(100, abs=1)
    batcher.add(prompt("long"), 1)
    batcher.advance(2)
    assert reply.written == pytest.approx(102, abs=1)


def test_a_request_that_does_not_fit_waits_inside():
    batcher, prompts = Batcher(COSTS, 60 * BLOCK_TOKENS), [prompt(name, reply_tokens=500) for name in "ab"]
    for each in prompts:
        batcher.add(each, 0)
    batcher.advance(3)
    assert (batcher.running, batcher.waiting) == (prompts[:1], prompts[1:])

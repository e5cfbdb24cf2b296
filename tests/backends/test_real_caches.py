"""Real engines with caches that their sessions outgrow."""

import random
import re

import pytest
import requests

from tests.support import gpu_engines, real_engines
from tests.support.clients import content_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

WORDS = ("the", "red", "cat", "sat", "on", "a", "green", "hill", "near", "old", "town", "and", "sea")  # a token each
AGENTS, TURNS = 6, 6
SETTINGS = {"timeouts": {"lease": 30}}


def words(count):
    return " ".join(random.choices(WORDS, k=count))


def counter(server, name):
    return float(re.search(rf"^{name}\S* (\S+)$", requests.get(f"{server.url}/metrics", timeout=60).text, re.M)[1])


@pytest.mark.large
def test_prompts_that_overflow_llama_cpps_shared_pool_fail_together_but_not_through_the_proxy(rig, background):
    def four_at_once(url):
        bodies = [{"messages": [{"role": "user", "content": words(130)}], "max_tokens": 8} for _ in range(4)]
        replies = [background(requests.post, f"{url}/v1/chat/completions", json=body, timeout=300) for body in bodies]
        return [reply.result() for reply in replies]

    with real_engines.llama_server(slots=None, context=512) as server:
        stack = rig.stack(server, **SETTINGS)
        assert [reply.json()["usage"]["completion_tokens"] > 0 for reply in four_at_once(stack.url)] == [True] * 4
        assert "Context size has been exceeded" not in server.log()
        assert sum("Context size has been exceeded" in reply.text for reply in four_at_once(server.url)) > 1


def share_read_again(stack, background, tokens_read):
    """Of the prompts of every turn but the first. `tokens_read` gives the engine's own count."""

    def agent():
        messages, sizes = [{"role": "user", "content": words(200)}], []
        for _ in range(TURNS):
            reply = stack.chat(messages=messages, max_tokens=2, temperature=0)
            messages += [{"role": "assistant", "content": content_of(reply)}, {"role": "user", "content": "Go on."}]
            sizes.append(reply.json()["usage"]["prompt_tokens"])
        return sizes

    before = tokens_read()
    sizes = [each.result() for each in [background(agent) for _ in range(AGENTS)]]
    return (tokens_read() - before - sum(each[-1] for each in sizes)) / sum(sum(each[:-1]) for each in sizes)


def check_the_cliff(rig, background, server, tokens_read):
    shares = [
        share_read_again(rig.stack(server, scheduler={"affinity": affinity}, **SETTINGS), background, tokens_read)
        for affinity in (False, True)
    ]
    print(f"Read again, without and with sessions: {shares[0]:.0%} and {shares[1]:.0%}")
    assert shares[0] > 0.6
    assert shares[1] < shares[0] / 2


@pytest.mark.large
def test_llama_cpp_has_the_cliff_only_without_sessions(rig, background):
    with real_engines.llama_server(slots=None, context=1024, extra_args=["--cache-ram", "0"]) as server:
        check_the_cliff(rig, background, server, lambda: counter(server, "llamacpp:prompt_tokens_total"))


@pytest.mark.opt_in
def test_vllm_has_the_cliff_only_without_sessions(rig, background):
    def tokens_read():
        return counter(server, "vllm:prefix_cache_queries_total") - counter(server, "vllm:prefix_cache_hits_total")

    with gpu_engines.vllm(extra_args=["--num-gpu-blocks-override", 32, "--max-model-len", 512]) as server:
        check_the_cliff(rig, background, server, tokens_read)

"""Which requests may be paused. tests/failures/test_same_reply.py shows on a real engine why others may not."""

import pytest

from llm_server.gateway.continuation import is_pausable
from llm_server.protocol.request import check_request


def may_be_paused(fields):
    return is_pausable(check_request("completion", {"prompt": "hi", "max_tokens": 9, **fields}, None, False))


@pytest.mark.parametrize(
    ("field", "harmless", "harmful"),
    [
        ("frequency_penalty", 0.0, 1),
        ("presence_penalty", 0, -0.5),
        ("repetition_penalty", 1.0, 1.1),
        ("repeat_penalty", 1, 0.9),
        ("dry_multiplier", 0, 0.8),
        ("mirostat", 0, 2),
        ("seed", -1, 0),
        ("stop", "\n", "\n\n"),
        ("stop", [], [".", "END"]),
        ("logprobs", False, 0),
        ("n_probs", 0, 2),
        ("ignore_eos", False, True),
        ("bad_words", [], ["two words"]),
        ("truncate_prompt_tokens", None, 100),
        ("a_sampler_of_next_year", None, 0),
    ],
)
def test_only_values_known_to_be_harmless_allow_a_pause(field, harmless, harmful):
    assert may_be_paused({field: harmless})
    assert not may_be_paused({field: harmful})


def test_samplers_without_a_memory_allow_a_pause():
    assert may_be_paused({"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0.05, "logit_bias": {"7": -100}})

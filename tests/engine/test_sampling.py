import numpy as np
import pytest

from llm_server.engine import InvalidRequest, Sampling
from llm_server.engine.sampling import Sampler

CHANCES = [0.15, 0.5, 0.05, 0.3]


def draws(count, logits=None, prompt=(), **options):
    sampler = Sampler(Sampling(**{"seed": 1, **options}), prompt, frozenset())
    logits = np.array(logits or np.log(CHANCES), np.float32)
    return [sampler.choose(logits) for _ in range(count)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"top_k": -1}, CHANCES),
        ({"top_k": 10**9}, CHANCES),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-5}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, np.square(CHANCES)),
        ({"top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0.81}, [0.15, 0.5, 0, 0.3]),
        ({"top_p": 0.79}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.2}, [0.15, 0.5, 0, 0.3]),
        ({"min_p": 1}, [0, 1, 0, 0]),
        ({"logit_bias": {1: -100, 2: np.log(10)}}, [0.15, 0, 0.5, 0.3]),
    ],
)
def test_tokens_are_drawn_with_the_chances_that_the_options_leave(options, weights):
    shares = np.bincount(draws(3000, **options), minlength=4) / 3000
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)
    assert list(shares > 0) == [weight > 0 for weight in weights]


def test_a_seed_repeats_the_draws():
    assert draws(50, seed=-7) == draws(50, seed=-7) != draws(50, seed=8)
    assert draws(50, seed=None) != draws(50, seed=None)


def test_presence_and_frequency_penalties_count_only_the_reply():
    logits = [3, 2.2, 0]
    assert draws(4, logits, [0], temperature=0, presence_penalty=1) == [0, 1, 0, 0]
    assert draws(5, logits, [0], temperature=0, frequency_penalty=0.5) == [0, 0, 1, 0, 1]


def test_the_repetition_penalty_counts_the_prompt_and_lowers_scores_of_either_sign():
    assert draws(2, [3, 2], [0], temperature=0, repetition_penalty=2) == [1, 0]
    assert draws(2, [-2, -3], [0], temperature=0, repetition_penalty=2) == [1, 0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "1"),
        ("top_p", 1.5),
        ("top_k", -2),
        ("top_k", 1.5),
        ("min_p", True),
        ("repetition_penalty", 0),
        ("max_tokens", 0),
        ("seed", "x"),
        ("stop", [1]),
        ("stop", ["x"] * 257),
        ("stop_token_ids", 2),
        ("logit_bias", {1: 101}),
        ("ignore_eos", "yes"),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(InvalidRequest, match=f"`{name}` must be"):
        Sampling(**{name: value})

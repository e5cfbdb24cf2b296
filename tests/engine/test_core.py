import random

import numpy as np
import pytest

from llm_server.engine import Engine, EngineOptions, InvalidRequest, Sampling
from llm_server.engine.runners.interface import Piece
from tests.engine.helpers import greedy, run_alone, run_until_idle, text_of, tokens_of
from tests.engine.tiny_model import END


@pytest.fixture
def engine(random_model):
    return Engine(EngineOptions(random_model))


@pytest.fixture
def scripted(scripted_model):
    return Engine(EngineOptions(scripted_model, token_budget=64))


def watch_passes(engine):
    passes, forward = [], engine.runner.forward

    def recording(pieces):
        results = forward(pieces)
        passes.append(pieces)
        return results

    engine.runner.forward = recording
    return passes


@pytest.mark.parametrize("seed", range(4))
def test_joins_aborts_and_a_tight_budget_change_no_reply(random_model, engine, seed):
    dice = random.Random(seed)
    budget = 384
    crowded = Engine(EngineOptions(random_model, slots=4, token_budget=budget))
    passes = watch_passes(crowded)
    requests = {
        str(number): (
            [dice.randrange(128) for _ in range(dice.choice([1, 5, 40, 200]))],
            Sampling(max_tokens=dice.randint(1, 150), seed=number, temperature=number % 2, ignore_eos=True),
        )
        for number in range(16)
    }
    to_add, aborted, received, restarts = list(requests), set(), {name: [] for name in requests}, 0
    while to_add or crowded.queue_length:
        if to_add and dice.random() < 0.2:
            crowded.add_request(*requests[to_add[0]], to_add.pop(0))
        if dice.random() < 0.01 and (victim := dice.choice(list(requests))) not in to_add:
            crowded.abort(victim)
            aborted.add(victim)
        for output in crowded.step():
            assert output.request_id not in aborted
            received[output.request_id] += output.token_ids
        if passes:
            pieces = passes.pop()
            assert len(pieces) <= 4
            assert sum(piece.cache[0].shape[1] for piece in pieces) <= budget
            restarts += sum(piece.start == 0 for piece in pieces)

    assert restarts > len(requests), "the budget never forced a request to start again"
    for name, request in requests.items():
        alone = tokens_of(run_alone(engine, *request))
        assert received[name] == (alone[: len(received[name])] if name in aborted else alone)


def test_one_pass_serves_every_stream_while_a_long_prompt_is_read_in_pieces(engine):
    for name in "abc":
        engine.add_request(name, greedy(100), name)
    engine.step()
    passes = watch_passes(engine)
    engine.add_request("x" * 1000, greedy(1), "long")
    steps = [{output.request_id for output in engine.step()} for _ in range(8)]
    assert steps == [{"a", "b", "c"}] * 7 + [{"a", "b", "c", "long"}]
    assert [sum(len(piece.tokens) for piece in pieces) for pieces in passes] == [131] * 7 + [107]


def test_a_short_prompt_does_not_wait_for_a_long_one(engine):
    engine.add_request("x" * 1000, greedy(1), "long")
    engine.add_request("short", greedy(1), "short")
    assert [output.request_id for output in engine.step()] == ["short"]


def test_requests_beyond_the_slots_wait_in_order(random_model):
    engine = Engine(EngineOptions(random_model, slots=1))
    for name in "abc":
        engine.add_request("Hi", greedy(2), name)
    assert engine.queue_length == 3
    assert "".join(output.request_id for _ in range(7) for output in engine.step()) == "aabbcc"


def test_an_id_is_taken_only_while_its_request_runs(engine):
    engine.abort("unknown")
    engine.add_request("Hi", greedy(1), "a")
    with pytest.raises(InvalidRequest, match="still running"):
        engine.add_request("Hi", greedy(1), "a")
    engine.step()
    engine.abort("a")
    engine.add_request("Hi", greedy(1), "a")
    assert engine.queue_length == 1


def test_text_arrives_in_whole_characters_with_true_counts(scripted):
    outputs = run_alone(scripted, "Say ", greedy(None))
    assert [output.text for output in outputs if output.text] == list("Hé🙂,w✓rld")
    assert [output.finish_reason for output in outputs] == [None] * 15 + ["stop"]
    assert (outputs[-1].prompt_tokens, outputs[-1].completion_tokens, outputs[-1].token_ids) == (4, 16, (END,))


@pytest.mark.parametrize(
    ("sampling", "text", "reason", "count"),
    [
        (greedy(5), "Hé", "length", 5),
        (greedy(None, stop="🙂,w"), "Hé", "stop", 9),
        (greedy(None, stop=["", "rld", ",w"]), "Hé🙂", "stop", 9),
        (greedy(None, stop=["ld!"]), "Hé🙂,w✓rld", "stop", 16),
        (greedy(9, stop=[",w✓"]), "Hé🙂,w", "length", 9),
        (greedy(None, stop=["Say"]), "Hé🙂,w✓rld", "stop", 16),
        (greedy(None, stop_token_ids=[ord(",")]), "Hé🙂", "stop", 8),
        (greedy(None, stop=["H", "w"], min_tokens=2), "Hé🙂,", "stop", 9),
        (greedy(16, ignore_eos=True), "Hé🙂,w✓rld", "length", 16),
        (greedy(16, ignore_eos=True, skip_special_tokens=False), "Hé🙂,w✓rld</s>", "length", 16),
        (greedy(16, min_tokens=16, logit_bias={ord("!"): 1}), "Hé🙂,w✓rld!", "length", 16),
    ],
)
def test_where_a_reply_ends(scripted, sampling, text, reason, count):
    outputs = run_alone(scripted, "Say ", sampling)
    assert (text_of(outputs), outputs[-1].finish_reason, outputs[-1].completion_tokens) == (text, reason, count)


def test_the_budget_caps_the_context(scripted):
    outputs = run_alone(scripted, " " * 63, greedy(1000))
    assert (text_of(outputs), outputs[-1].finish_reason) == ("H", "length")
    with pytest.raises(InvalidRequest, match="maximum context length is 64 tokens, but the prompt has 64"):
        scripted.add_request(" " * 64, greedy(1), "long")


def test_a_failed_step_fails_its_requests_and_spares_those_waiting(random_model):
    engine = Engine(EngineOptions(random_model, slots=2))
    for name in "abc":
        engine.add_request("Hi", greedy(3), name)

    def out_of_memory(pieces):
        del engine.runner.forward
        raise MemoryError

    engine.runner.forward = out_of_memory
    endings = {name: outputs[-1].finish_reason for name, outputs in run_until_idle(engine).items()}
    assert endings == {"a": "error", "b": "error", "c": "length"}


def test_a_request_with_no_token_left_to_choose_fails_alone(engine):
    engine.add_request("Hi", greedy(3, min_tokens=1, stop_token_ids=list(range(258))), "impossible")
    engine.add_request("Hi", greedy(3), "fine")
    outputs = run_until_idle(engine)
    assert "no token to choose" in outputs["impossible"][-1].error
    assert outputs["fine"][-1].finish_reason == "length"


def test_an_embedding_read_in_pieces_beside_a_stream_is_the_mean_of_the_whole_text(engine):
    tokens = list(b"A long text. " * 30)
    engine.add_request("Hi", greedy(10), "stream")
    engine.add_request(tokens, None, "text")
    [output] = run_until_idle(engine)["text"]
    mean = engine.runner.forward([Piece(tokens, 0, [], "hidden")])[0].mean(axis=0)
    assert output.embedding == pytest.approx(mean / np.linalg.norm(mean), abs=1e-5)

"""A model that is split into stages. test_ray.py runs the same on Ray."""

from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_server.engine import Engine, EngineError, EngineOptions
from llm_server.engine.runners.stages import Stage
from tests.engine.helpers import greedy
from tests.engine.stages import split_engine
from tests.engine.tiny_model import write_tiny_model


def mixed_batch(engine):
    """Requests join at different steps, one is aborted, and one is an embedding."""
    joins = {
        0: ("Hi", greedy(40)),
        2: ("A long prompt. " * 12, greedy(30)),
        3: ("Aborted", greedy(99)),
        5: ("Hi", None),
    }
    results, step = defaultdict(list), 0
    while step < 10 or engine.queue_length:
        if step in joins:
            engine.add_request(*joins[step], str(step))
        if step == 9:
            engine.abort("3")
        for output in engine.step():
            results[output.request_id] += output.embedding or output.token_ids
        step += 1
    return results


@pytest.mark.parametrize("stages", [2, 3, 5])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_split_model_gives_the_same_tokens_and_frees_its_caches(tmp_path, stages, is_tied):
    folder = write_tiny_model(tmp_path, num_hidden_layers=5, tie_word_embeddings=is_tied)
    engine, workers = split_engine(folder, "numpy", stages, token_budget=256)  # so small that requests are paused
    results = mixed_batch(engine)
    assert results == mixed_batch(Engine(EngineOptions(folder, "numpy", token_budget=256)))
    assert len(results["2"]) == 30
    engine.runner.release_caches()
    assert [len(worker.caches) for worker in workers] == [0] * stages


@given(st.integers(1, 100), st.integers(1, 100), st.integers(0, 300_000))
def test_every_layer_is_in_exactly_one_stage(layers, stages, vocabulary):
    config = {"num_hidden_layers": layers, "hidden_size": 512, "vocab_size": vocabulary}
    if stages > layers:
        with pytest.raises(EngineError, match=f"has {layers} layers"):
            Stage(0, stages).layers(config)
        return
    shares = [Stage(number, stages).layers(config) for number in range(stages)]
    assert [layer for share in shares for layer in share] == list(range(layers))
    assert all(shares)

import json
import os
import subprocess

import numpy as np
import openai
import pytest

from tests.support.installs import REPOSITORY, extras_python, model_folder
from tests.support.real_engines import bundled_engine

pytestmark = [pytest.mark.large, pytest.mark.slow, pytest.mark.timeout(900)]

GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
WINDOW = {**GROUPED, "sliding_window": 20}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


@pytest.fixture(scope="module")
def measure():
    """Calls a function of versus_transformers. One process serves all calls, since importing torch takes seconds."""
    command = [extras_python(), "-m", "tests.engine.versus_transformers"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=REPOSITORY, env=environment, **pipes) as process:

        def measure(*call):
            print(json.dumps(call), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer

        yield measure
        process.kill()


def assert_matches(result, runner):
    assert result["runner"] == runner
    assert [len(reply) for reply in result["replies"]] == [16, 16, 6, 16, 16, 16]
    assert result["replies"] == result["their_replies"]
    assert len(result["logit_differences"]) >= 86
    assert np.max(result["logit_differences"]) < 1e-3
    assert result["embedding_difference"] < 1e-4


@pytest.mark.parametrize(("choice", "runner"), [("numpy", "NumpyRunner"), ("transformers", "PackedRunner")])
def test_smollm2_matches_alone_and_in_a_mixed_batch(measure, choice, runner):
    result = measure("real_model", str(model_folder()), choice)
    print("Largest difference in a logit:", max(result["logit_differences"]))
    assert_matches(result, runner)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "stored_as": "float16"}),
        ("llama", {**GROUPED, "rope_parameters": LLAMA_3_ROPE, "stored_as": "bfloat16"}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}}),
        ("mistral", {**GROUPED, "sliding_window": None}),
        ("qwen2", {**GROUPED, "tie_word_embeddings": True}),
        ("qwen3", {**GROUPED, "head_dim": 32}),
    ],
)
def test_the_numpy_runner_matches_on_the_llama_family(measure, family, changes):
    assert_matches(measure("random_model", family, "numpy", changes), "NumpyRunner")


each_packed_family = pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma", GROUPED),
        ("gemma2", {**WINDOW, "attn_logit_softcapping": 0.1}),
        ("gemma3_text", {**WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt_neox", {}),
        ("granite", GROUPED),
        ("llama", GROUPED),
        ("mistral", WINDOW),
        ("mixtral", WINDOW),
        ("olmo2", GROUPED),
        ("phi", {}),
        ("phi3", WINDOW),
        ("qwen2", {**WINDOW, "use_sliding_window": True, "max_window_layers": 2}),
        ("qwen3", GROUPED),
        ("qwen3_moe", {**GROUPED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
        ("smollm3", GROUPED),
        ("starcoder2", WINDOW),
    ],
)


@each_packed_family
def test_packed_families_match(measure, family, changes):
    assert_matches(measure("random_model", family, "transformers", changes), "PackedRunner")


@each_packed_family
def test_packed_families_match_when_split_and_no_stage_holds_half_of_the_weights(measure, family, changes):
    result = measure("random_model", family, "transformers", changes, 4)
    assert_matches(result, "PipelineRunner")
    assert max(result["weights"]) < result["all_weights"] * (0.5 if family != "gpt2" else 0.6)  # GPT-2's positions


@pytest.mark.parametrize("family", ["bloom", "falcon", "mamba"])
def test_other_families_match_by_taking_turns(measure, family):
    result = measure("random_model", family, "auto", {})
    assert_matches(result, "TurnTakingRunner")
    assert result["splits_prompts"] == (family != "mamba")


def test_an_embedding_model_is_served(measure):
    folder = model_folder("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["A cat sat on the mat.", "Kittens", "Interest rates rose again in the third quarter of the year."]
    with bundled_engine("--model", folder, python=extras_python()) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        ours = np.array([item.embedding for item in client.embeddings.create(model="smol", input=texts).data])
        with pytest.raises(openai.BadRequestError, match="only makes embeddings"):
            client.completions.create(model="smol", prompt="Hi")
        with pytest.raises(openai.BadRequestError, match="maximum context length is 512"):
            client.embeddings.create(model="smol", input="word " * 600)
    assert ours == pytest.approx(np.array(measure("sentence_embeddings", str(folder), texts)), abs=1e-4)


def test_a_causal_model_of_another_family_is_served():
    with bundled_engine("--model", model_folder("distilbert/distilgpt2"), python=extras_python()) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        reply = client.completions.create(model="smol", prompt="The United States of", temperature=0, max_tokens=1)
        assert reply.choices[0].text == " America"
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            client.chat.completions.create(model="smol", messages=[{"role": "user", "content": "Hi"}])

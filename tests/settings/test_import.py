"""`llm-server import`: what it prints loads, means what the other file meant, and leaves nothing out in silence."""

import itertools
import random

import pytest
import yaml
from click.testing import CliRunner

from llm_server.cli import main
from llm_server.settings.loading import Source
from tests.support.clients import content_of
from tests.support.installs import gguf_model
from tests.support.real_engines import llama_command
from tests.support.waiting import free_port

LITELLM = """
shared: &gpu1 {api_base: "http://gpu1:8000/v1", api_key: os.environ/GPU_KEY}
include: [more.yaml]
credential_list:
  - {credential_name: uni, credential_values: {api_base: "https://uni.openai.azure.com/", api_key: azure-secret}}
model_list:
  - model_name: llama
    litellm_params: {<<: *gpu1, model: hosted_vllm/meta/llama-3, max_parallel_requests: 32}
    model_info: {input_cost_per_token: 2e-7, output_cost_per_token: 0.0000008}
  - model_name: exact
    litellm_params: {<<: *gpu1, model: openai/meta/llama-3, temperature: 0, stop: ["\\n\\n"], extra_body: {think: no}}
  - model_name: embed
    litellm_params: {model: ollama/nomic}
    model_info: {mode: embedding}
  - {model_name: gpt, litellm_params: {model: azure/my-gpt, litellm_credential_name: uni}}
  - {model_name: titan, litellm_params: {model: bedrock/titan, aws_secret_access_key: aws-secret}}
router_settings: {model_group_alias: {default: exact}, fallbacks: [{exact: [gpt, titan]}], num_retries: 2}
general_settings: {master_key: os.environ/MASTER, allowed_ips: [10.0.0.1], max_request_size_mb: 8}
guardrails: [{guardrail_name: pii}]
"""
MORE = "model_list:\n  - {model_name: small, litellm_params: {model: groq/llama-8b}}\n"

LLAMA_SWAP = """
healthCheckTimeout: 500
startPort: 9100
globalTTL: 90
apiKeys: ["${env.TEAM_KEY}"]
macros:
  context: 4096
  attention: on
  server: |
    # the build with CUDA
    llama-server --port ${PORT} -fa ${attention} -c ${context}
models:
  writer: &base
    cmd: |
      ${server}
      # -m old.gguf
      -m "${env.MODELS}/${MODEL_ID} v2.gguf"
    env: ["CUDA_VISIBLE_DEVICES=0,1"]
    ttl: 0
  coder:
    <<: *base
    ttl: -1
    macros: {context: 32768}
    aliases: [gpt-4o]
    filters: {stripParams: top_k, setParams: {temperature: 0.2}, setParamsByID: {"${MODEL_ID}:hot": {temperature: 1}}}
  embed: {cmd: "docker run -p 7000:80 tei", cmdStop: "docker stop ${MODEL_ID}", proxy: "http://127.0.0.1:7000"}
  broken: {cmd: "server --port ${PORT} > log"}
groups:
  always: {persistent: true, swap: false, exclusive: false, members: [embed]}
peers:
  lab: {proxy: "http://lab:8080", models: [writer, big]}
hooks: {on_startup: {preload: [embed]}}
"""


@pytest.fixture
def imported(tmp_path, monkeypatch):
    for name in ("GPU_KEY", "MASTER", "GROQ_API_KEY", "TEAM_KEY", "MODELS"):
        monkeypatch.setenv(name, name.lower())
    (tmp_path / "more.yaml").write_text(MORE)

    def run(content, succeeds=True):
        (path := tmp_path / "theirs.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        result = CliRunner().invoke(main, ["import", str(path)], catch_exceptions=False)
        assert (result.exit_code == 0) == succeeds, result.output
        return Source().parse(result.stdout.encode()) if succeeds else None, result.stderr

    return run


@pytest.mark.parametrize("content", [LITELLM, LITELLM.replace("\n", "\r\n").encode("utf-16")], ids=["plain", "windows"])
def test_litellms_deployments_become_one_backend_for_each_server(imported, content):
    settings, _ = imported(content)
    gpu, ollama, azure, groq = settings.cluster
    assert gpu.models == {"llama": "meta/llama-3", "exact-plain": "meta/llama-3"}
    assert (gpu.backend_url, gpu.api_key, gpu.concurrent_gens, gpu.is_hosted) == (
        "http://gpu1:8000",
        "gpu_key",
        32,
        False,
    )
    assert (ollama.backend_url, ollama.kind) == ("http://localhost:11434", {"embed": "embedding"})
    assert (azure.backend_url, azure.headers) == ("https://uni.openai.azure.com/openai", {"api-key": "azure-secret"})
    assert (groq.api_key, groq.is_hosted, groq.models) == ("groq_api_key", True, {"small": "llama-8b"})
    assert settings.aliases["exact"] == settings.aliases["default"]
    assert settings.aliases["exact"].defaults == {"temperature": 0, "stop": ["\n\n"], "think": False}
    assert (settings.prices["llama"].input, settings.prices["llama"].output) == (0.2, 0.8)
    assert settings.fallbacks == {"exact-plain": ("gpt",)}
    assert (settings.admin_key, settings.auth_required, settings.limits.body_mb) == ("master", True, 8)


def test_all_that_litellms_file_loses_is_named_and_no_secret_is(imported):
    _, notes = imported(LITELLM)
    for lost in ("general_settings.allowed_ips", "guardrails", "bedrock", "num_retries", "GPU_KEY, GROQ_API_KEY"):
        assert lost in notes
    assert "-secret" not in notes


def test_llama_swaps_models_become_backends_that_start_on_demand(imported):
    settings, notes = imported(LLAMA_SWAP)
    writer, coder, embed, lab = settings.cluster
    command = "env|CUDA_VISIBLE_DEVICES=0,1|llama-server|--port|9102|-fa|on|-c|4096|-m|models/writer v2.gguf"
    assert "|".join(writer.start) == command
    assert (coder.backend_url, coder.start[4], coder.start[8]) == ("http://localhost:9101", "9101", "32768")
    assert [each.idle_stop for each in (writer, coder, embed)] == [None, 90, 90]
    assert [each.devices for each in (writer, coder, embed)] == [("gpu0",), ("gpu0",), ()]
    assert embed.stop == ("docker", "stop", "embed")
    temperatures = {name: (alias.model, alias.defaults.get("temperature")) for name, alias in settings.aliases.items()}
    assert temperatures == {
        **dict.fromkeys(("coder", "gpt-4o"), ("coder-plain", 0.2)),
        "coder:hot": ("coder-plain", 1),
        "big": ("lab/big", None),
    }
    assert lab.models == {"lab/writer": "writer", "lab/big": "big"}
    assert (settings.keys[0].key, settings.timeouts.load) == ("team_key", 500)
    for lost in ("filters.stripParams (of coder)", "hooks", "(broken): start: it is run with no shell"):
        assert lost in notes


def test_two_models_share_a_device_exactly_if_no_set_of_the_matrix_has_both(imported):
    chance, names = random.Random(1), list("abcdefg")

    def expression(depth):
        """Its text, and its sets spelt out."""
        if not depth:
            return (name := chance.choice(names)), [{name}]
        (left, lefts), (right, rights) = expression(depth - 1), expression(chance.randrange(depth))
        if chance.random() < 0.5:
            return f"({left} | {right})", lefts + rights
        return f"{left} & {right}", [one | other for one in lefts for other in rights]

    for _ in range(20):
        (first, firsts), (second, seconds) = expression(3), expression(2)
        matrix = {"vars": {"x": "g"}, "sets": {"one": f"{first} | {second}", "two": "+one & x"}}
        sets = [each | {"g"} for each in firsts + seconds]
        models = {name: {"cmd": "server ${PORT}"} for name in names}
        settings, _ = imported(yaml.dump({"models": models, "matrix": matrix}))
        for one, other in itertools.combinations(settings.cluster, 2):
            assert set(one.devices).isdisjoint(other.devices) == any({one.name, other.name} <= each for each in sets)


def test_an_entry_that_repeats_another_goes_alone(imported):
    settings, notes = imported("models:\n" + "".join(f"  {name}: {{cmd: run, proxy: 'http://a:1'}}\n" for name in "ab"))
    assert [backend.name for backend in settings.cluster] == ["a"]
    assert "Left out cluster[1] (b)" in notes


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
MACRO_BOMB = "macros:\n  m0: xx\n" + "".join(f"  m{n}: ${{m{n - 1}}}${{m{n - 1}}}\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("cluster: []\n", "neither LiteLLM's"),
        ("", "neither LiteLLM's"),
        ("model_list:\n  - model_name: a\n", "model_list[0] is not as its program expects"),
        ("models: [a]\n", "models is not as"),
        ("model_list: [\n", "line"),
        ("include: [gone.yaml]\n", "Cannot read"),
        ("models: {a: {cmd: x}}\nmatrix: {sets: {s: 'a & ('}}\n", "groups or matrix"),
        (BOMB, "nested anchors"),
        (MACRO_BOMB + "models: {a: {cmd: '${m39}'}}\n", "macros make a value of over"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_read_is_refused_with_its_place(imported, content, says):
    assert says in imported(content, succeeds=False)[1]


@pytest.mark.large
def test_a_real_llama_server_is_started_from_llama_swaps_file(rig, tmp_path):
    command = " ".join(map(str, llama_command("${PORT}", 1, 256, "-m", gguf_model())))
    (path := tmp_path / "theirs.yaml").write_text(
        yaml.dump({"startPort": free_port(), "models": {"a": {"cmd": command}}})
    )
    ours = yaml.safe_load(CliRunner().invoke(main, ["import", str(path)]).stdout)
    assert content_of(rig.stack(*ours.pop("cluster"), **ours).chat(model="a", max_tokens=4))

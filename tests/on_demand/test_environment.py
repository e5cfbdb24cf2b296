"""What an engine that is started on demand finds in its environment."""

import pytest

from llm_server.settings.model import Settings, key_digest
from llm_server.workers.on_demand.process import engine_environment
from tests.support.on_demand import Journal
from tests.support.serve import Serve
from tests.support.waiting import wait_until

SECRETS = {"ADMIN": "the-admin-key-of-this-test", "ADA": "the-key-of-ada", "LLM_SERVER_KEY": "a-key-for-batches"}
NEEDED = {"OWN": "the-engines-own-key", "HF_TOKEN": "hf_token", "CUDA_VISIBLE_DEVICES": "0"}


def test_start_and_stop_get_what_an_engine_needs_and_none_of_the_proxys_secrets(rig, tmp_path):
    entry = Journal(tmp_path).entry("a", api_key="${OWN}", stop=["sh", "-c", "env > stop.env"])
    entry["start"] = ["sh", "-c", 'env > start.env; exec env "$@"', "sh", *entry["start"]]
    settings = {"cluster": [entry], "admin_key": "${ADMIN}", "keys": [{"name": "ada", "key": "${ADA}"}]}
    server = Serve(tmp_path, rig.backend(), SECRETS | NEEDED, **settings)
    try:
        wait_until(lambda: server.chat(SECRETS["ADA"], model="a").ok, "the engine to answer", 60)
    finally:
        server.terminate()
    for command in ("start", "stop"):
        found = dict(line.partition("=")[::2] for line in (tmp_path / f"{command}.env").read_text().splitlines())
        assert [name for name in (*SECRETS, "_LLM_SERVER_OVERRIDES") if name in found] == []
        assert {name: found.get(name) for name in NEEDED} == NEEDED


SETTINGS = Settings(
    redis_url="redis://llm:queue-password@10.0.0.5:6379",
    records_url="rediss://10.0.0.6?password=records-password&ssl_ca_certs=/etc/ca.crt",
    metrics_key="m",
    registration_key="registration-key",
    keys=[{"name": "a", "key": "sk-piece-of-0-key"}, {"name": "b", "key_sha256": key_digest("hashed")}],
    join_tokens=[{"name": "lab", "token_sha256": key_digest("hashed-token"), "models": "m"}],
    sign_on={
        "allow": "*",
        "oidc": {"issuer": "http://a", "client_id": "llm", "client_secret": "oidc", "public_url": "http://b"},
    },
    cluster=[
        {"backend_url": "127.0.0.1:9001", "api_key": "shared-key"},
        {"backend_url": "127.0.0.1:9002", "api_key": "shared-key"},
        {"backend_url": "me:basic-password@127.0.0.1:9003/v1", "api_key": "anothers-key"},
    ],
)


@pytest.mark.parametrize(
    "value",
    [
        *(SETTINGS.redis_url, "queue-password", "records-password", "10.0.0.6?" + SETTINGS.records_url.split("?")[1]),
        *("m", "registration-key\n", "piece-of", "hashed", "oidc", "anothers-key", "basic-password"),
        *("me:basic-password@127.0.0.1:9003/v1", "sk-llm-" + "0" * 48, "admin-" + "x" * 43),
        *("hashed-token", "join-" + "0" * 48),
    ],
)
def test_a_secret_is_withheld_under_any_name(value):
    assert engine_environment({"ANY": value}, SETTINGS, SETTINGS.cluster[0]) == {}


@pytest.mark.parametrize("value", ["shared-key", "0", "", "10.0.0.5", "llm", "/etc/ca.crt", "/opt/oidc/bin:/bin"])
def test_what_only_resembles_a_secret_is_kept(value):
    variables = {"ANY": value, "LLM_SERVER_ENGINE_KEY": value}
    assert engine_environment(variables, SETTINGS, SETTINGS.cluster[0]) == variables

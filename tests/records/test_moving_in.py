"""Clients of LiteLLM keep their keys and their settings."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import openai
import pytest

from bench.targets.litellm import VERSION
from llm_server.accounts.records.class_list import read_class_list
from llm_server.settings.model import key_digest
from tests.records.helpers import ADMIN_KEY, admin, run, wait_for_verdict
from tests.support.installs import conda_env, python_env
from tests.support.scripted import counting

SETTINGS = {"admin_key": ADMIN_KEY, "keys": [{"name": "old", "key": "sk-from-the-file"}]}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize("path", ["", "/openai/v1"])
def test_a_base_url_may_lack_v1(stack, path):
    client = openai.OpenAI(base_url=stack.url + path, api_key="sk-from-the-file")
    assert [model.id for model in client.models.list()] == ["m"]
    assert client.chat.completions.create(model="m", messages=HELLO, max_tokens=2).choices[
        0
    ].message.content == counting(2)
    assert client.responses.create(model="m", input="hello", max_output_tokens=16, store=False).output_text
    assert client.batches.list().data == []
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_azures_client_names_the_model_in_the_path_and_sends_api_key(stack):
    client = openai.AzureOpenAI(
        azure_endpoint=stack.url, azure_deployment="m", api_key="sk-from-the-file", api_version="1"
    )
    assert client.chat.completions.create(model="ignored", messages=HELLO, max_tokens=2).model == "m"


@pytest.mark.parametrize("header", ["api-key", "x-litellm-api-key"])
def test_a_key_may_come_in_another_header(stack, header):
    assert stack.get("/models", headers={header: "sk-from-the-file"}).ok
    assert stack.get("/models", headers={header: "wrong"}).status_code == 401


def test_a_row_with_a_hash_is_never_taken_for_a_header_or_a_total():
    table = f"name,key_sha256,group\nsum,{'a' * 64},\nbot,{'b' * 64},Email"
    assert [name for name, _ in read_class_list(table).keys] == ["sum", "bot"]


def test_a_key_is_added_by_its_hash_and_only_once(stack):
    table = f"name,key_sha256,tokens_per_day\nada,{key_digest('sk-adas').upper()},500\n"
    result = run(stack.path, "keys", "add", "--from", "-", stdin=table)
    assert "sk-llm-" not in result.output
    wait_for_verdict(stack, (200, None), key="sk-adas")
    assert stack.get("/v1/usage", key="sk-adas").json()["day"]["limit"] == 500
    run(stack.path, "keys", "revoke", "ada")
    for secrets in (["sk-adas"], ["sk-from-the-file"], [ADMIN_KEY], ["sk-new", "sk-new"]):
        rows = "".join(f"bo{at},{key_digest(secret)}\n" for at, secret in enumerate(secrets))
        assert admin(stack, "POST", "keys", {"class_list": "name,key_sha256\n" + rows}).status_code == 409


ROWS = """
INSERT INTO "LiteLLM_TeamTable" (team_id, team_alias) VALUES ('t1', 'physics');
INSERT INTO "LiteLLM_UserTable" (user_id, user_email, max_budget, budget_duration)
  VALUES ('u1', 'bo@x.example', 7, '7d');
INSERT INTO "LiteLLM_VerificationToken"
  (token, key_alias, team_id, user_id, models, rpm_limit, tpm_limit, max_budget, budget_duration, expires, blocked)
VALUES
  ('{}', 'lab', 't1', 'u1', '{{m,other}}', 60, 90000, 2.5, '24h', '2099-06-07', NULL),
  ('{}', NULL, NULL, 'u1', '{{all-proxy-models}}', NULL, NULL, NULL, NULL, NULL, false),
  ('{}', 'monthly', NULL, NULL, '{{}}', NULL, NULL, 10, '1mo', NULL, NULL),
  ('{}', 'blocked', NULL, NULL, '{{}}', NULL, NULL, NULL, NULL, NULL, true),
  ('{}', 'browser', 'litellm-dashboard', 'u1', '{{}}', NULL, NULL, NULL, NULL, NULL, NULL);
"""


@pytest.mark.opt_in
@pytest.mark.timeout(900)
def test_the_manuals_query_reads_litellms_own_tables_in_postgresql(stack):
    """The tables come from LiteLLM's migrations, and the hashes from its code."""
    programs, litellm = (
        conda_env("postgresql", "postgresql") / "bin",
        python_env("litellm", f"litellm[proxy]=={VERSION}"),
    )
    manual = (Path(__file__).parents[2] / "docs/from-litellm-or-llama-swap.md").read_text()
    query = re.search(r"(?s)```sql\n(.*?)```", manual)[1]
    hashing = "from litellm.proxy._types import hash_token; print(*(hash_token(f'sk-{n}') for n in range(5)))"
    offline = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    hashes = subprocess.check_output([litellm / "bin/python", "-c", hashing], text=True, env=offline).split()[-5:]
    migrations = sorted(litellm.glob("lib/*/site-packages/litellm_proxy_extras/migrations/*/migration.sql"))
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root

        def call(program, *words, text=None):
            command = [programs / program, *words]
            return subprocess.run(command, input=text, text=True, stdout=subprocess.PIPE, check=True, user=user).stdout

        control = ["pg_ctl", "-D", f"{folder}/data", "-l", f"{folder}/log"]
        psql = ["psql", "-h", folder, "-d", "postgres", "--csv", "-v", "ON_ERROR_STOP=1"]
        call("initdb", f"{folder}/data")
        call(*control, "-o", f"-k {folder} -h ''", "start")
        try:
            call(*psql, text=";\n".join([*(path.read_text() for path in migrations), ROWS.format(*hashes)]))
            table = call(*psql, text=query)
        finally:
            call(*control, "stop")
    run(stack.path, "groups", "add", "physics")
    keys = json.loads(run(stack.path, "keys", "add", "--from", "-", "--json", stdin=table).stdout)["keys"]
    fields = ("group", "models", "expires", "budget_per_day", "budget_per_month")
    assert {key["name"]: [key[field] for field in fields] for key in keys} == {
        "lab": ["physics", ["m", "other"], "2099-06-07", 2.5, None],
        f"bo@x.example-{hashes[1][:6]}": [None, None, None, None, 30],
        "monthly": [None, None, None, None, 10],
    }
    assert next(key for key in keys if key["name"] == "lab")["limits"]["tokens_per_minute"] == 90000
    wait_for_verdict(stack, (200, None), key="sk-0")
    assert stack.chat(key="sk-1").ok

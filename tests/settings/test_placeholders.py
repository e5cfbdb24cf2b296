"""Text that stands for a secret is never taken for the secret."""

import pytest

from llm_server.settings.values import secret
from tests.records.helpers import ADMIN_KEY
from tests.support.waiting import wait_until

OIDC = "{issuer: 'http://a', client_id: a, public_url: 'http://b', client_secret: $SECRET}"


@pytest.mark.parametrize(
    "text",
    [
        *("$ADMIN_KEY", "$admin_key", "$AdminKey", "$$KEY", "sk-$KEY", '"$KEY"', "${KEY}", "${KEY:-x}", "${KEY"),
        *("{KEY}", "$(KEY)", "{{.Values.key}}", "${{secrets.KEY}}", "%KEY%", "%(key)s", "@KEY@", "__KEY__"),
        *("<your-key>", "os.environ/MASTER_KEY", "$env:KEY", "${env.KEY}", "YOUR_API_KEY"),
        *("$PREFIX$KEY", "$SITE-admin", "$KEY_A:$KEY_B", "<KEY_1>", "sk-...", "sk-llm-..."),
    ],
)
def test_a_placeholder_is_no_secret(text):
    with pytest.raises(ValueError, match="placeholder"):
        secret(text)


@pytest.mark.parametrize("text", ["$ecret-7f3a9c", "pa$$word", "%7f3a9c", "sk-KEY", "$2b$12$abcDEF", "{7f3a-9c}"])
def test_a_real_secret_may_hold_the_same_signs(text):
    assert secret(text) == text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("\nadmin_key: $ADMIN_KEY", "line 2: admin_key: this is a placeholder"),
        ("admin_key: ${HANDED_ON}", "admin_key: this is a placeholder"),
        ("admin_key: !env ADMIN_KEY", "admin_key: a YAML tag is not read"),
        ("metrics_key: '%METRICS%'", "metrics_key: this is a placeholder"),
        ("registration_key: $KEY", "registration_key: this is a placeholder"),
        ("keys:\n- name: a\n  key: $ALICE_KEY", "line 3: keys[0].key: this is a placeholder"),
        ("cluster: [{backend_url: a, api_key: os.environ/key}]", "cluster[0].api_key: this is a placeholder"),
        ("cluster: [{backend_url: 'http://a/?key=$KEY'}]", "a value in its query is a placeholder"),
        ("cluster: [{backend_url: a, models: m, start: engine --api-key $KEY}]", "write ${KEY}"),
        ("cluster: [{backend_url: a, models: m, start: engine --api-key $key}]", "--api-key is a placeholder"),
        ("cluster: [{backend_url: a, models: m, start: engine --api-key=<your-key>}]", "--api-key is a placeholder"),
        ("cluster: [{backend_url: a, models: m, start: API_KEY=%KEY% engine}]", "API_KEY is a placeholder"),
        ("redis_url: redis://:$PASSWORD@a", "redis_url: its user or password is a placeholder"),
        (f"sign_on: {{allow: '*', oidc: {OIDC}}}", "sign_on.oidc.client_secret: this is a placeholder"),
    ],
)
def test_check_refuses_one_wherever_a_secret_goes(run_on, monkeypatch, content, words):
    monkeypatch.setenv("HANDED_ON", "$ADMIN_KEY")
    result = run_on(content, "check")
    assert result.exit_code == 1
    assert words in result.output


def test_a_commands_other_words_may_look_like_one(run_on):
    assert run_on("cluster: [{backend_url: a, models: m, start: engine --eos-token <eos>}]", "check").exit_code == 0


def test_a_running_server_does_not_take_one_for_its_admin_key(rig):
    stack = rig.stack(admin_key=ADMIN_KEY, daemons=0)
    stack.save(admin_key="$ADMIN_KEY")
    wait_until(lambda: "admin_key: " in stack.logs, "the edit to be read")
    assert stack.get("/admin/api/overview", key="$ADMIN_KEY").status_code == 401
    assert stack.get("/admin/api/overview", key=ADMIN_KEY).status_code == 200

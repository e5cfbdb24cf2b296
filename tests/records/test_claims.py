"""A command says that a change is in force only once a running server has taken it up."""

import pytest
import yaml

from tests.records.helpers import run, verdict

CLOSED, UNSEEN = "From now on every client needs a key", "No running server has taken up this change"


@pytest.fixture
def elsewhere(tmp_path):
    """Writes a config that is not the server's."""

    def write(**settings):
        (tmp_path / "other.yml").write_text(yaml.safe_dump({"data_dir": "other", **settings}))
        return tmp_path / "other.yml"

    return write


def test_a_key_in_other_records_is_not_said_to_close_the_proxy(stack, elsewhere):
    said = run(elsewhere(), "keys", "add", "ann").stderr
    assert stack.chat().ok
    assert CLOSED not in said
    assert UNSEEN in said


def test_a_change_is_refused_where_the_server_is_seen_to_use_other_records(stack, elsewhere, redis):
    config = elsewhere(redis_url=stack.redis.url, records_url=redis.url)
    assert "--config" in run(config, "keys", "add", "ann", succeeds=False).stderr
    assert redis.client.dbsize() == 0


def test_every_kind_of_change_says_that_no_server_has_seen_it(elsewhere, redis, tmp_path):
    config, saved = elsewhere(records_url=redis.url), tmp_path / "backup.json"
    run(config, "backup", saved)
    changes = [
        *(("groups", "add", "g"), ("groups", "update", "g", "--priority", 1), ("groups", "remove", "g")),
        *(("keys", "add", "k"), ("keys", "update", "k", "--priority", 1), ("keys", "revoke", "k"), ("restore", saved)),
    ]
    assert [words for words in changes if UNSEEN not in run(config, *words).stderr] == []


@pytest.mark.parametrize("sees_the_queue", [True, False])
def test_what_a_command_claims_holds_as_it_returns(rig, elsewhere, sees_the_queue):
    stack = rig.stack(daemons=0)
    config = stack.path if sees_the_queue else elsewhere(records_url=stack.redis.url)
    made = run(config, "keys", "add", "ann")
    assert CLOSED in made.stderr
    assert stack.get("/v1/usage").status_code == 401
    assert UNSEEN not in run(config, "keys", "revoke", "ann").stderr
    assert verdict(stack.get("/v1/usage", key=made.stdout.strip())) == (401, "revoked_key")


@pytest.mark.parametrize("kind", ["keys", "groups"])
def test_advice_carries_the_config(elsewhere, redis, kind):
    config = elsewhere(records_url=redis.url)
    assert f"`llm-server {kind} add NAME --config {config}`" in run(config, kind, "list").stdout


@pytest.mark.parametrize(
    ("words", "lister"),
    [
        (("keys", "revoke", "nobody"), "keys list"),
        (("keys", "revoke", "sk-llm-0123"), "keys list"),
        (("keys", "add", "ann", "--group", "typo"), "groups list"),
        (("keys", "list", "--in-group", "typo"), "groups list"),
        (("groups", "remove", "typo"), "groups list"),
    ],
)
def test_the_advice_for_an_unknown_name_carries_the_config(elsewhere, redis, words, lister):
    config = elsewhere(records_url=redis.url)
    assert f"`llm-server {lister} --config {config}`" in run(config, *words, succeeds=False).stderr

"""Nobody learns from a prefix cache what somebody else has sent."""

import json

import pytest

from tests.front.sign_on.people import Person
from tests.records.helpers import ADMIN_KEY, admin, new_key, run, run_json
from tests.support.batches import chat_line, ended, start
from tests.support.scripted import Call
from tests.support.waiting import wait_until

SETTINGS = {
    "admin_key": ADMIN_KEY,
    "auth_required": False,
    "trusted_proxies": ["127.0.0.1"],
    "sign_on": {"headers": {"user": "Remote-User"}, "allow": "*"},
    "groups": [{"name": "team", "share_cache": True}, {"name": "other", "share_cache": True}, {"name": "class"}],
    "keys": [
        *({"name": name, "key": f"{name}-key"} for name in ("ann", "bob")),
        *(
            {"name": f"{group}{n}", "key": f"{group}{n}-key", "group": group}
            for group in ("team", "class")
            for n in "12"
        ),
        {"name": "other1", "key": "other1-key", "group": "other"},
        {"name": "site", "key": "site-key", "per_user": True},
    ],
}
MESSAGES = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def _cluster(module_rig):
    owners = {"m": "vllm", "llama.cpp": "llamacpp", "unknown": "someone"}
    engines = {name: module_rig.backend((name,), owner) for name, owner in owners.items()}
    return module_rig.stack(*engines.values(), default_model="m", **SETTINGS), engines


@pytest.fixture
def engines(_cluster):
    for engine in _cluster[1].values():
        engine.forget()
    return _cluster[1]


@pytest.fixture
def proxy(_cluster):
    return _cluster[0]


@pytest.fixture
def salt_of(proxy, engines):
    def salt_of(**request):
        proxy.chat(model="m", **request).raise_for_status()
        return engines["m"].calls[-1].body["cache_salt"]

    return salt_of


APART = {
    "two keys": ({"key": "ann-key"}, {"key": "bob-key"}),
    "users in the body": ({"key": "site-key", "user": "ann"}, {"key": "site-key", "user": "bob"}),
    "a user and the key": ({"key": "site-key", "user": "ann"}, {"key": "site-key"}),
    "made-up keys at one address": ({"key": "mine"}, {"key": "yours"}),
    "one made-up key at two addresses": ({"key": "none"}, {"key": "none", "headers": {"X-Forwarded-For": "192.0.2.1"}}),
    "an ordinary group": ({"key": "class1-key"}, {"key": "class2-key"}),
    "two groups that share": ({"key": "team1-key"}, {"key": "other1-key"}),
    "a client's own salts": ({"key": "ann-key", "cache_salt": "a"}, {"key": "ann-key", "cache_salt": "b"}),
    "one salt from two clients": ({"key": "ann-key", "cache_salt": "a"}, {"key": "bob-key", "cache_salt": "a"}),
}
TOGETHER = {
    "one key": ({"key": "ann-key"}, {"key": "ann-key", "user": "ignored"}),
    "one user": ({"key": "site-key", "user": "ann"}, {"key": "site-key", "headers": {"X-OpenWebUI-User-Id": "ann"}}),
    "no key": ({}, {}),
    "a group that shares": ({"key": "team1-key"}, {"key": "team2-key"}),
}


@pytest.mark.parametrize(("one", "other"), APART.values(), ids=APART)
def test_two_people_have_two_caches(salt_of, one, other):
    assert salt_of(**one) != salt_of(**other)


@pytest.mark.parametrize(("one", "other"), TOGETHER.values(), ids=TOGETHER)
def test_one_person_or_a_group_that_shares_has_one(salt_of, one, other):
    assert salt_of(**one) == salt_of(**other)


def test_a_known_salt_does_not_lead_into_its_cache(salt_of):
    anns = salt_of(key="ann-key")
    assert salt_of(key="bob-key", cache_salt=anns) != anns


def test_a_signed_in_persons_keys_have_one_cache(proxy, salt_of):
    ada = Person(proxy)
    ada.call("GET", "account/sign-in", headers={"Remote-User": "ada"})
    assert salt_of(key=ada.new_key("laptop")) == salt_of(key=ada.new_key("desk"))


def test_a_managed_group_shares_while_the_admin_says_so(proxy, salt_of):
    assert run_json(proxy.path, "groups", "add", "lab", "--share-cache")["groups"][0]["share_cache"] is True
    one, other = (new_key(proxy, name, group="lab") for name in ("lab1", "lab2"))
    assert salt_of(key=one) == salt_of(key=other)
    saved = proxy.folder / "backup.json"
    run(proxy.path, "backup", saved)
    assert json.loads(saved.read_text())["groups"][0]["terms"] == {"share_cache": True}
    run(proxy.path, "restore", saved)
    admin(proxy, "PATCH", "groups/lab", {"share_cache": False}).raise_for_status()
    wait_until(lambda: salt_of(key=one) != salt_of(key=other), "the caches to part")


def test_a_key_cannot_be_told_to_share(proxy):
    assert admin(proxy, "POST", "keys", {"name": "k", "share_cache": True}).json()["error"]["param"] == "share_cache"


ROUTES = {
    "/v1/completions": {"prompt": "hi"},
    "/v1/responses": {"input": "hi"},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 2},
    "/api/chat": {"messages": MESSAGES},
    "/api/v1/generate": {"prompt": "hi", "max_length": 2},
    "/completion": {"prompt": "hi", "n_predict": 2},
    "/v1/embeddings": {"input": "hi"},
    "/v1/rerank": {"query": "hi", "documents": ["a"]},
}


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_uses_the_persons_cache(proxy, engines, salt_of, path):
    anns, engine = salt_of(key="ann-key"), engines["m"]
    engine.calls.clear()
    engine.script = lambda call: call.json({"error": {"message": "seen"}}, 400)
    proxy.post(path, {"model": "m", **ROUTES[path]}, key="ann-key")
    assert [call.body.get("cache_salt") for call in engine.calls] == [anns]


@pytest.mark.parametrize("path", [*ROUTES, "/api/generate", "/api/embed"])
def test_every_route_heeds_the_user_in_the_body(proxy, engines, salt_of, path):
    theirs, engine = salt_of(key="site-key", user="cy"), engines["m"]
    engine.calls.clear()
    engine.script = lambda call: call.json({"error": {"message": "seen"}}, 400)
    proxy.post(path, {"model": "m", "user": "cy", **ROUTES.get(path, {"prompt": "hi", "input": "hi"})}, key="site-key")
    assert [call.body.get("cache_salt") for call in engine.calls] == [theirs]


@pytest.mark.parametrize("key", ["ann-key", "made-up"])
def test_a_batch_uses_its_owners_cache(proxy, engines, salt_of, key):
    client = proxy.openai(key)
    ended(client, start(client, [chat_line("a", model="m")]))
    assert engines["m"].calls[0].body["cache_salt"] == salt_of(key=key)


def test_a_continued_reply_stays_in_its_cache(proxy, engines, salt_of):
    anns, engine = salt_of(key="ann-key"), engines["m"]

    def break_off(call):
        engine.script = Call.count
        call.send(" 0")
        call.end(marker=False)

    engine.script = break_off
    assert "[DONE]" in proxy.chat(model="m", key="ann-key", stream=True, max_tokens=3).text
    assert [call.body["cache_salt"] for call in engine.calls[1:]] == [anns, anns]


@pytest.mark.parametrize("model", ["llama.cpp", "unknown"])
@pytest.mark.parametrize("stream", [True, False])
def test_an_engine_without_salts_does_not_say_what_was_cached(proxy, engines, model, stream):
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 8}}
    counts = {"usage": usage | {"prompt_cache_hit_tokens": 8}, "timings": {"cache_n": 8, "prompt_n": 1}}

    def script(call):
        choice = {"index": 0, "finish_reason": "stop"}
        if not call.body.get("stream"):
            return call.json({"choices": [choice | {"message": {"role": "assistant", "content": "a"}}], **counts})
        call.write(call._event(choices=[choice | {"delta": {"content": "a"}}], **counts))
        call.write(call._event(choices=[], **counts))
        return call.end()

    engines[model].script = script
    options = {"include_usage": True, "continuous_usage_stats": True}
    text = proxy.chat(model=model, stream=stream, stream_options=options, timings_per_token=True).text
    assert '"prompt_tokens":9' in text
    assert "cache" not in text


def test_without_separate_caches_salts_and_counts_pass_through(rig):
    engine = rig.backend(owner="llamacpp")
    engine.script = lambda call: (
        call.send("a", "stop"),
        call.send_usage(9, 1, prompt_tokens_details={"cached_tokens": 8}),
        call.end(),
    )
    stack = rig.stack(engine, separate_caches=False)
    assert '"cached_tokens":8' in stack.chat(stream=True, stream_options={"include_usage": True}, cache_salt="a").text
    assert engine.calls[0].body["cache_salt"] == "a"


def test_a_probe_says_which_engines_cannot_keep_caches_apart(proxy):
    lines = run(proxy.path, "check", "--probe").stdout.splitlines()
    assert sorted(line.split("'")[1] for line in lines if "cannot keep people's caches" in line) == [
        "llama.cpp",
        "unknown",
    ]

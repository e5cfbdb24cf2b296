"""Named backends, our names for their models, and aliases with defaults."""

import pytest

from llm_server.settings.document import ConfigError
from llm_server.settings.loading import Source
from tests.backends.engines import ENGINES
from tests.records.helpers import ADMIN_KEY, admin
from tests.support.clients import events
from tests.support.waiting import wait_until

ALIASES = """
aliases:
  precise:
    model: ours
    defaults:
      temperature: 0
      top_p: .5
      max_tokens: 5
      stop: ["7", END]
      chat_template_kwargs: {enable_thinking: False, style: short}
  "exact-*": {model: ours, defaults: {temperature: 0}}
  bare: ours
"""


@pytest.fixture(scope="module")
def named(module_rig):
    backend = module_rig.backend(models=("org/theirs", "hidden", "kept"), context=2000)
    entry = {"backend_url": backend.url}
    stack = module_rig.stack(
        entry | {"name": "team a", "api_key": "a", "models": {"ours": "org/theirs", "kept": "kept"}},
        entry | {"name": "team-b", "api_key": "b", "models": {"twin": "org/theirs"}},
        admin_key=ADMIN_KEY,
    )
    stack.path.write_text(stack.path.read_text() + ALIASES)
    wait_until(lambda: stack.chat(model="bare").ok, "the aliases to apply")
    return stack, backend


def test_clients_see_our_names_and_the_engine_gets_its_own(named):
    stack, backend = named
    listed = {entry["id"]: entry["max_model_len"] for entry in stack.get("/v1/models").json()["data"]}
    assert listed == dict.fromkeys(("ours", "kept", "twin", "precise", "bare"), 2000)
    assert stack.chat(model="ours").json()["model"] == "ours"
    assert backend.calls[-1].body["model"] == "org/theirs"
    assert next(events(stack.chat(model="twin", stream=True)))["model"] == "twin"
    assert stack.chat(model="org/theirs").status_code == 404


def test_one_url_serves_under_two_keys_and_each_shows_by_its_name(named):
    stack, backend = named
    for model, key, logged in (("ours", "a", 'backend="team a"'), ("twin", "b", "backend=team-b")):
        assert stack.chat(model=model).ok
        assert backend.calls[-1].headers["Authorization"] == f"Bearer {key}"
        wait_until(lambda logged=logged: logged in stack.logs)
    assert 'llm_server_backend_up{backend="team a"} 1' in stack.get("/metrics", key=ADMIN_KEY).text
    assert {backend["name"] for backend in admin(stack, "GET", "overview").json()["backends"]} == {"team a", "team-b"}


def test_an_alias_fills_in_defaults_with_their_types(named):
    stack, backend = named
    assert stack.chat(model="precise", top_p=None).ok
    sent = backend.calls[-1].body
    assert {field: sent[field] for field in ("temperature", "top_p", "max_tokens", "stop")} == {
        "temperature": 0,
        "top_p": 0.5,
        "max_tokens": 5,
        "stop": ["7", "END"],
    }
    assert sent["chat_template_kwargs"] == {"enable_thinking": False, "style": "short"}


def test_a_requests_own_fields_win(named):
    stack, backend = named
    assert stack.chat(model="precise", temperature=1, max_completion_tokens=2, chat_template_kwargs={"style": "x"}).ok
    sent = backend.calls[-1].body
    assert sent["temperature"] == 1
    assert {sent.get("max_tokens", 2), sent.get("max_completion_tokens", 2)} == {2}
    assert sent["chat_template_kwargs"] == {"enable_thinking": False, "style": "x"}


def test_defaults_apply_under_a_glob_and_in_another_dialect(named):
    stack, backend = named
    body = {"model": "exact-1", "max_tokens": 2, "messages": [{"role": "user", "content": "hi"}]}
    assert stack.post("/v1/messages", body).ok
    assert backend.calls[-1].body["temperature"] == 0


def test_every_kind_of_engine_serves_under_a_mapped_name(rig):
    engines = [kind().start() for kind in ENGINES]
    try:
        stack = rig.stack(*(engine.entry() | {"models": {f"our-{engine.name}": engine.model}} for engine in engines))
        wait_until(lambda: len(stack.get("/v1/models").json()["data"]) == len(engines))
        for engine in engines:
            assert stack.chat(model=f"our-{engine.name}", max_tokens=2).ok, engine.name
            assert engine.calls[-1].body.get("model", engine.model) == engine.model
    finally:
        for engine in engines:
            engine.stop()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("cluster:\n- {backend_url: a, api_key: x}\n- {backend_url: a, api_key: y}", "give each entry a `name`"),
        ("cluster:\n- {backend_url: a, name: x}\n- {backend_url: a, name: y}", "twice with the same key"),
        ("cluster:\n- backend_url: a\n  models:\n  - ours: theirs", "with no dash"),
        ("aliases:\n  a: {model: m, defaults: {stream: true}}", "stream is for each request to say"),
        ("aliases:\n  a: {model: m, default: {seed: 1}}", "did you mean defaults"),
    ],
)
def test_mistakes_are_explained(text, words):
    with pytest.raises(ConfigError, match=words):
        Source().parse(text.encode())

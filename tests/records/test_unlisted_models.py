"""What holds for a key while its model is not listed, or its model's context is not known."""

import threading

import pytest

from tests.support.waiting import wait_until

BACKEND = {"models": ("private", "llama-big", "gpt-oss"), "context": None}
ENTRIES = ("made-up", "llama-latest", "planned", "gpt-oss", "gpt-o*", "gpt-4o", "gpt-*")
SETTINGS = {
    "aliases": {"llama-*": "llama-big", "gpt-*": "private", "*": "private"},
    "fallbacks": {"planned": ["llama-big"]},
    "keys": [
        *({"name": entry, "key": f"key-for-{entry}", "models": [entry]} for entry in ENTRIES),
        *({"name": name, "key": f"key-for-{name}", "group": "class"} for name in ("ann", "bob")),
    ],
    "groups": [{"name": "class", "tokens_per_day": 1_000_000}],
}


def status_of(stack, entry, name=None):
    return stack.chat(model=name or entry, key=f"key-for-{entry}").status_code


def listed(stack):
    return [model["id"] for model in stack.get("/v1/models", key="key-for-ann").json()["data"]]


@pytest.mark.parametrize("entry", ["made-up", "llama-latest"])
def test_a_name_that_no_model_has_ever_had_still_goes_by_its_alias(stack, entry):
    assert status_of(stack, entry) == 200


def test_a_model_that_only_the_config_names_is_not_replaced_by_an_alias(stack):
    assert status_of(stack, "planned") == 403


def test_a_huge_max_tokens_does_not_hold_up_the_group(stack, backend, background):
    gate = threading.Event()
    backend.script = lambda call: (call.wait(gate), call.body.update(max_tokens=3), call.count())
    replies = [background(stack.chat, model="private", key=f"key-for-{n}", max_tokens=10**8) for n in ("ann", "bob")]
    wait_until(lambda: len(backend.open_calls) == 2, "both to run at once")
    gate.set()
    assert all(reply.result().ok for reply in replies)


def test_a_model_that_has_gone_is_not_replaced_by_an_alias(stack, backend, rig):
    cluster = stack.settings["cluster"]
    stack.save(cluster=[cluster[0] | {"models": ["private", "llama-big"]}])
    wait_until(lambda: "gpt-oss" not in listed(stack), "the model to go")
    assert status_of(stack, "gpt-oss") == 403
    assert status_of(stack, "gpt-o*", "gpt-oss") == 403
    assert status_of(stack, "gpt-4o") == 200

    silent = rig.backend(started=False)  # it may turn out to have a gpt-4o
    stack.save(cluster=[*cluster, {"backend_url": silent.url}])
    wait_until(lambda: status_of(stack, "gpt-4o") == 403, "the name to be in doubt")
    assert status_of(stack, "gpt-*", "gpt-4o") == 200
    stack.save(cluster=cluster)

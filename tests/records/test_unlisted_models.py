"""What holds for a key while its model is not listed, or its model's context is not known."""

import threading

import pytest

from tests.support.waiting import wait_until

BACKEND = {"models": ("private", "llama-big", "gpt-oss"), "context": None}
ENTRIES = ("made-up", "llama-latest", "gpt-oss", "gpt-o*", "gpt-*", "private")
SETTINGS = {
    "aliases": {"llama-*": "llama-big", "gpt-*": "private", "*": "private"},
    "keys": [
        *({"name": entry, "key": f"key-for-{entry}", "models": [entry]} for entry in ENTRIES),
        *({"name": name, "key": f"key-for-{name}", "group": "class"} for name in ("ann", "bob")),
    ],
    "groups": [{"name": "class", "tokens_per_day": 1_000_000}],
}


def status_of(stack, entry, name=None):
    return stack.chat(model=name or entry, key=f"key-for-{entry}").status_code


@pytest.mark.parametrize(
    ("entry", "name", "status"),
    [
        ("made-up", "made-up", 403),
        ("llama-latest", "llama-latest", 403),
        ("gpt-*", "gpt-4o", 200),
        ("private", "x", 200),
    ],
)
def test_a_glob_alias_is_for_keys_that_name_it_or_its_target(stack, entry, name, status):
    assert status_of(stack, entry, name) == status


def test_a_huge_max_tokens_does_not_hold_up_the_group(stack, backend, background):
    gate = threading.Event()
    backend.script = lambda call: (call.wait(gate), call.body.update(max_tokens=3), call.count())
    replies = [background(stack.chat, model="private", key=f"key-for-{n}", max_tokens=10**8) for n in ("ann", "bob")]
    wait_until(lambda: len(backend.open_calls) == 2, "both to run at once")
    gate.set()
    assert all(reply.result().ok for reply in replies)


def test_a_front_that_never_saw_a_model_does_not_hand_its_users_an_alias(rig):
    stack = rig.stack(rig.backend(("private", "llama-big")), **SETTINGS)
    assert status_of(stack, "gpt-oss") == 403
    assert status_of(stack, "gpt-o*", "gpt-oss") == 403

"""Clients of an engine that cannot stream images, and of models that an engine says cannot see or call tools."""

import base64
import random

import ollama
import pytest
from openai.types import ImageEditCompletedEvent, ImageGenCompletedEvent

from tests.support.waiting import wait_until

PICTURES = [base64.b64encode(random.Random(size).randbytes(size)).decode() for size in (10, 2_000_000)]
SHOWN = {"seer": ["completion", "vision"], "thinker": ["completion", "tools", "thinking"], "old": None}


@pytest.fixture(scope="module")
def proxy(module_rig):
    painter, llama, engine = module_rig.backend(("brush",)), module_rig.backend(owner="llamacpp"), module_rig.backend()
    painter.script = lambda call: call.json({"created": 7, "data": [{"b64_json": each} for each in PICTURES]})
    properties = {"modalities": {"vision": False}, "chat_template_caps": {"supports_tools": True}}
    llama.routes["/props"] = lambda call: call.json(properties)
    engine.routes["/api/tags"] = lambda call: call.json({"models": [{"name": name} for name in SHOWN]})
    engine.routes["/api/ps"] = lambda call: call.json({"models": []})
    engine.routes["/api/show"] = lambda call: call.json({"capabilities": SHOWN[call.body["model"]]})
    return module_rig.stack(
        {"backend_url": painter.url, "kind": "image"}, llama, {"backend_url": engine.url, "mode": "ollama"}
    )


def test_images_that_come_whole_are_streamed_as_events(proxy):
    events = list(proxy.openai().images.generate(model="brush", prompt="A cat", n=2, size="64x64", stream=True))
    assert [ImageGenCompletedEvent.model_validate(event.to_dict()).b64_json for event in events] == PICTURES
    assert events[0].size == "64x64"


def test_and_so_are_edits(proxy):
    events = proxy.openai().images.edit(model="brush", prompt="Join", image=("a.png", b"a", "image/png"), stream=True)
    assert [ImageEditCompletedEvent.model_validate(event.to_dict()).b64_json for event in events] == PICTURES


@pytest.mark.parametrize(
    ("model", "capabilities"),
    [
        ("m", ["completion", "tools", "thinking"]),
        ("seer", SHOWN["seer"]),
        ("thinker", SHOWN["thinker"]),
        ("old", ["completion", "tools", "vision", "thinking"]),
    ],
)
def test_show_claims_all_that_no_engine_denies(proxy, model, capabilities):
    client = ollama.Client(proxy.url, timeout=60)
    assert wait_until(lambda: client.show(model)).capabilities == capabilities

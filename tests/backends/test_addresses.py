"""Where a server's routes are found, and what its health check learns."""

import pytest

from llm_server.backends.recognise import adapter_for
from llm_server.backends.transport import Transport
from llm_server.protocol.errors import MalformedOutput
from llm_server.settings.model import Backend
from tests.support.clients import content_of
from tests.support.scripted import counting

# The path in backend_url, where the routes are, and whether it lists its models.
ADDRESSES = {
    "released": ("/llm/v1/", "/llm/v1", True),
    "released-without-v1": ("/v2/engine", "/v2/engine/v1", True),
    "gemini": ("/v1beta/openai/", "/v1beta/openai", True),
    "zhipu": ("/api/paas/v4", "/api/paas/v4", False),
    "no-prefix": ("", "", True),
    "azure": ("/openai/deployments/d?api-version=1&key=secret", "/openai/deployments/d", False),
}


def not_found(call):
    call.json({"detail": "Not Found"}, 404)


def serve_under(backend, prefix, has_list):
    routes = {f"{prefix}/chat/completions": lambda call: call.count() if call.body else call.json({}, 400)}
    routes |= {f"{prefix}/models": backend.routes["/v1/models"]} if has_list else {}

    def route(path):
        backend.calls.append(path)
        return routes.get(path.partition("?")[0], not_found)

    backend.route = route


def test_any_address_works(rig):
    backends, entries = {}, []
    for name, (path, prefix, has_list) in ADDRESSES.items():
        backends[name] = backend = rig.backend((name,), "someone")
        serve_under(backend, prefix, has_list)
        entries.append({"backend_url": backend.url + path, "models": None if has_list else [name]})
    stack = rig.stack(*entries)
    assert {name: content_of(stack.chat(model=name)) for name in ADDRESSES} == dict.fromkeys(ADDRESSES, counting(3))
    assert "/openai/deployments/d/chat/completions?api-version=1&key=secret" in backends["azure"].calls
    assert "secret" not in stack.logs


def describe(backend, **settings):
    config = Backend(backend_url=backend.url, **settings)
    return adapter_for(config, Transport(config)).describe()


@pytest.mark.parametrize("answer", [not_found, lambda call: call.json({"error": "Unexpected endpoint"})])
def test_a_server_without_any_route_is_not_up(rig, answer):
    backend = rig.backend()
    backend.route = lambda path: answer
    with pytest.raises(MalformedOutput, match="check its backend_url"):
        describe(backend, models=["m"])


def test_each_model_of_a_router_has_its_own_context_and_none_is_loaded_by_asking(rig):
    router = rig.backend()
    states = {"a": "loaded", "b": "loaded", "c": "unloaded"}
    router.listing = [
        {"id": name, "owned_by": "llamacpp", "status": {"value": state}} for name, state in states.items()
    ]
    for name, context in (("a", 512), ("b", 4096)):
        props = {"total_slots": 2, "default_generation_settings": {"n_ctx": context}}
        router.routes[f"/props?model={name}&autoload=false"] = lambda call, props=props: call.json(props)
    found = describe(router)
    assert (found.contexts, found.slots, found.unloaded) == ({"a": 512, "b": 4096, "c": 0}, 2, ("c",))
    assert not any("model=c" in call.path for call in router.gets)


def test_a_lora_adapter_has_its_parents_context(rig):
    backend = rig.backend(context=2048)
    backend.listing.append({"id": "tuned", "owned_by": "vllm", "parent": "m"})
    assert describe(backend).contexts == {"m": 2048, "tuned": 2048}


def test_sglangs_context_is_what_its_memory_holds(rig):
    backend = rig.backend(owner="sglang", context=32768)
    backend.routes["/server_info"] = lambda call: call.json({"max_req_input_len": 8186})
    assert describe(backend).contexts == {"m": 8186}


def test_tei_is_named_by_its_info_and_gets_no_more_inputs_than_it_takes(rig):
    backend = rig.backend()
    info = {"model_id": "org/embedder", "max_client_batch_size": 32, "model_type": {"embedding": {}}}
    backend.routes = {"/info": lambda call: call.json(info), "/worker_get_status": not_found}

    def embed(call):
        data = [{"index": index, "embedding": [int(text)]} for index, text in enumerate(call.body["input"])]
        call.json({"data": data, "usage": {"prompt_tokens": len(data)}}, 413 if len(data) > 32 else 200)

    backend.script = embed
    reply = rig.stack(backend).post("/v1/embeddings", {"model": "org/embedder", "input": list(map(str, range(70)))})
    assert reply.status_code == 200, reply.text
    assert [item["embedding"] for item in reply.json()["data"]] == [[number] for number in range(70)]

"""The HTTP routes of KoboldAI, text-generation-webui, llama.cpp and SillyTavern; token counts; CORS."""

import contextlib
import json
import threading

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.front.dialects.sockets import ask, open_socket, read_reply, receive, text_in
from tests.support.clients import events
from tests.support.scripted import counting
from tests.support.waiting import wait_until

PAGE = "https://chat.example.com"
BACKEND = {"models": ("m", "other"), "context": 4096}
SETTINGS = {
    "slots": 2,
    "fronts": 2,
    "auth_required": False,
    "admin_key": "the-admins-long-secret",
    "limits": {"requests_per_minute": None},
    "keys": [
        {"name": "alice", "key": "alice"},
        {"name": "bob", "key": "bob", "limits": {"max_output_tokens": 5}},
        {"name": "shared", "key": "shared", "per_user": True},
        {"name": "hasty", "key": "hasty", "limits": {"requests_per_minute": 1}},
    ],
}
STREAM = "/api/extra/generate/stream"


@contextlib.contextmanager
def saved(stack, is_in_force, **changes):
    before = {"cors_origins": [], **stack.settings}
    stack.save(**changes)
    wait_until(is_in_force, "the change to be in force")
    yield
    stack.save(**before)
    wait_until(lambda: not is_in_force(), "the change to be undone")


def pause_after_first_words(backend):
    release = threading.Event()
    backend.script = lambda call: (call.send("first"), call.wait(release), call.send(" last", "length"), call.end())
    return release


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/api/v1/model", {"result": "m"}),
        ("/api/latest/info/version", {"result": "1.2.5"}),
        ("/api/extra/version", {"result": "KoboldCpp", "version": "1.76", "protected": False}),
        ("/api/v1/config/max_length", {"value": 5}),
        ("/api/v1/config/max_context_length", {"value": 4096}),
        ("/api/extra/true_max_context_length", {"value": 4096}),
        ("/v1/internal/model/info", {"model_name": "m"}),
        ("/v1/model", {"id": "m"}),
        ("/info", {"model_id": "m"}),
        ("/props?model=other", {"model_alias": "other", "default_generation_settings": {"n_ctx": 4096}}),
    ],
)
def test_what_clients_ask_first(stack, path, expected):
    assert expected.items() <= stack.get(path, key="bob").json().items()


def test_a_closed_proxy_tells_strangers_its_version_and_no_model(stack):
    with saved(stack, lambda: stack.get("/api/extra/version").json()["protected"], auth_required=True):
        assert stack.get("/api/v1/info/version").ok
        assert stack.get("/api/v1/model").json() == {"result": "llm-server/protected-model"}
        assert stack.get("/api/v1/model", key="wrong").json()["detail"]["type"] == "unauthorized"
        for path in ("/props", "/info", "/api/tags", "/v1/model/list", "/api/v1/config/max_context_length"):
            assert stack.get(path).status_code == 401
        for path in ("/tokenize", "/api/extra/abort", "/api/extra/generate/check", "/api/v1/model"):
            assert stack.post(path, {"prompt": "hi"}).status_code == 401


def test_models_can_be_listed_but_not_loaded(stack):
    assert stack.post("/api/v1/model", {"action": "list"}).json() == {"result": ["m", "other"]}
    assert stack.post("/api/v1/model", {"action": "info"}).json()["result"]["model_name"] == "m"
    assert stack.post("/api/v1/model", {"action": "unload"}).status_code == 400


def test_a_kobold_request_reaches_vllm_in_its_words(stack, backend):
    request = {"memory": "A ", "prompt": "B", "max_length": "9", "rep_pen": "1.1", "top_k": 0, "sampler_seed": -1}
    request |= {"stop_sequence": ["\nYou:", ""], "grammar": 'root ::= "a"', "sampler_order": [6, 0], "n": 3}
    reply = stack.post("/api/v1/generate", request, key="bob").json()
    assert reply == {"results": [{"text": counting(5), "finish_reason": "length"}]}
    sent = backend.calls[0].body
    expected = {"prompt": "A B", "max_tokens": 5, "repetition_penalty": 1.1, "top_k": -1, "stop": ["\nYou:"]}
    assert (expected | {"structured_outputs": {"grammar": 'root ::= "a"'}}).items() <= sent.items()
    assert not sent.keys() & {"seed", "sampler_order", "n", "max_length"}


def test_kobolds_stream_has_named_events_and_no_end_marker(stack):
    response = stack.post(STREAM, {"prompt": "hi", "max_length": 3})
    *tokens, last = events(response)
    assert "".join(token["token"] for token in tokens) == counting(3)
    assert last == {"token": "", "finish_reason": "length"}
    assert response.text.count("event: message\n") == len(tokens) + 1


@pytest.mark.parametrize("path", ["/v1/completions", "/completion"])
def test_sillytaverns_samplers_are_translated_and_unknown_ones_pass(stack, backend, path):
    request = {"prompt": "hi", "api_type": "huggingface", "api_server": "http://user:secret@here", "model": "tgi"}
    request |= {"max_tokens": 9, "n_predict": 9, "dry_sequence_breakers": '["\\n", ":"]', "grammar": "", "skew": 2}
    request |= {"logit_bias": [[7, 1.5], [8, False]], "custom_token_bans": "9, 10", "ban_eos_token": True}
    assert stack.post(path, request, key="bob").ok
    sent = backend.calls[0].body
    expected = {"max_tokens": 5, "n_predict": 5, "dry_sequence_breakers": ["\n", ":"], "ignore_eos": True, "skew": 2}
    assert (expected | {"logit_bias": {"7": 1.5, "8": -100, "9": -100, "10": -100}}).items() <= sent.items()
    assert not sent.keys() & {"api_type", "api_server", "grammar"}


def test_llama_cpp_gives_each_choice_its_ending(stack, backend):
    backend.script = lambda call: (call.send("a", "stop"), call.send("b", "length", index=1), call.end())
    sent = list(events(stack.post("/completion", {"prompt": "hi", "n": 2, "stream": True})))
    seen = [(event["index"], event["content"], event.get("stop_type")) for event in sent]
    assert seen == [(0, "a", None), (1, "b", None), (0, "", "eos"), (1, "", "limit")]


@pytest.mark.parametrize(
    ("owner", "genkey", "asker", "named", "stops"),
    [
        ((None, None), "K1", (None, None), "K1", True),
        ((None, None), "K1", (None, None), "K2", False),
        ((None, None), None, (None, None), None, False),
        ((None, None), "K1", ("alice", None), "K1", False),
        (("alice", None), "K1", ("alice", None), None, True),
        (("alice", None), "K1", ("bob", None), "K1", False),
        (("alice", None), None, ("bob", None), None, False),
        (("shared", None), None, ("shared", None), None, False),
        (("shared", "ann"), "K1", ("shared", "ben"), "K1", False),
        (("shared", "ann"), None, ("shared", "ann"), None, True),
    ],
)
def test_nobody_stops_or_reads_another_persons_request(stack, backend, owner, genkey, asker, named, stops):
    release = pause_after_first_words(backend)
    request, naming = {"prompt": "hi", "genkey": genkey, "user": owner[1]}, {"genkey": named, "user": asker[1]}
    tokens = events(stack.post(STREAM, request, key=owner[0], stream=True))
    assert next(tokens)["token"] == "first"
    so_far = stack.post("/api/extra/generate/check", naming, key=asker[0]).json()
    assert so_far == {"results": [{"text": "first" if stops else ""}]}
    assert stack.post("/api/extra/abort", naming, key=asker[0], front=1).ok
    if not stops:
        release.set()  # the stop is in the front's inbox already, ahead of the next token
    rest = [(token["token"], token["finish_reason"]) for token in tokens]
    assert rest == ([("", "stop")] if stops else [(" last", None), ("", "length")])


def test_a_stopped_request_ends_normally_with_its_text_so_far(stack, backend, background):
    pause_after_first_words(backend)
    plain = background(stack.post, "/api/v1/generate", {"prompt": "hi", "genkey": "K"}, key="alice")
    wait_until(lambda: "first" in stack.post("/api/extra/generate/check", {"genkey": "K"}, key="alice").text)
    with open_socket(stack, additional_headers={"X-API-KEY": "alice"}) as socket:
        socket.send(json.dumps({"prompt": "hi"}))
        assert receive(socket)["text"] == "first"
        waiting = background(stack.post, STREAM, {"prompt": "hi"}, key="alice")
        stack.wait_for_waiting(1)
        assert stack.post("/api/v1/stop-stream", None, key="alice").json() == {"results": "success"}
        assert read_reply(socket) == [{"event": "stream_end", "message_num": 1}]
    assert plain.result(30).json() == {"results": [{"text": "first", "finish_reason": "stop"}]}
    assert list(events(waiting.result(30))) == [{"token": "", "finish_reason": "stop"}]


def test_a_request_that_the_admin_cancels_ends_in_an_error(stack, backend):
    pause_after_first_words(backend)
    with stack.post(STREAM, {"prompt": "hi"}, stream=True) as response:
        path = f"/admin/api/requests/{response.headers['X-Request-Id']}/cancel"
        assert stack.post(path, {}, key=SETTINGS["admin_key"]).ok
        *_, last = events(response)
    assert (last["finish_reason"], last["error"]["code"]) == ("error", "cancelled")
    assert last["error"]["message"] in last["token"]


def test_an_abort_that_is_ignored_says_so(stack):
    assert stack.post("/api/extra/abort", None).json() == {"success": "false", "done": "false"}
    assert stack.post("/api/v1/stop-stream", {}).json()["results"] == "ignored"


COUNTS = [
    ("/api/v1/token-count", {"prompt": "x" * 40}, lambda reply: reply["results"][0]["tokens"]),
    ("/api/extra/tokencount", {"prompt": "x" * 40, "special": False}, lambda reply: reply["value"]),
    ("/tokenize", {"content": "x" * 40, "model": "undefined"}, lambda reply: reply["count"]),
    ("/tokenize", {"messages": [{"role": "user", "content": "x" * 24}]}, lambda reply: reply["count"]),
    ("/v1/tokenize", {"prompt": "x" * 40, "model": "other"}, lambda reply: reply["count"]),
    ("/v1/internal/encode", {"text": "x" * 40}, lambda reply: reply["length"]),
    ("/v1/token/encode", {"text": "x" * 40, "add_bos_token": False}, lambda reply: reply["length"]),
]


@pytest.mark.parametrize(("path", "body", "count_in"), COUNTS)
def test_a_count_is_the_tokenizers_or_says_that_it_is_an_estimate(stack, backend, path, body, count_in):
    backend.routes["/tokenize"] = lambda call: call.json({"tokens": [5, 6, 7]})
    exact = stack.post(path, body).json()
    assert (count_in(exact), "estimated" in exact) == (3, False)
    backend.routes["/tokenize"] = lambda call: call.json({"tokens": "broken"})
    estimate = stack.post(path, body).json()
    assert (count_in(estimate), estimate["estimated"]) == (10, True)


def test_a_count_needs_no_slot_but_keeps_to_the_rate(stack, backend):
    release = pause_after_first_words(backend)
    backend.routes["/tokenize"] = lambda call: call.json({"tokens": [5]})
    running = [stack.post(STREAM, {"prompt": "hi"}, stream=True) for _ in range(2)]
    assert stack.post("/api/extra/tokencount", {"prompt": "hi"}, key="hasty").json() == {"value": 1, "ids": [5]}
    # Two more, because a new minute may begin before one of them.
    assert 429 in [stack.post("/tokenize", {"prompt": "hi"}, key="hasty").status_code for _ in range(2)]
    release.set()
    assert all("last" in response.text for response in running)


def preflight(stack, path, origin=PAGE):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-stainless-os"}
    return requests.options(stack.url + path, headers={"Origin": origin, **asked}, timeout=30)


def is_let_in(response):
    return "Access-Control-Allow-Origin" in response.headers


def test_by_default_no_other_origin_is_let_in(stack):
    assert not is_let_in(preflight(stack, "/v1/chat/completions"))
    assert not is_let_in(stack.get("/v1/models", headers={"Origin": PAGE}))
    assert stack.post("/api/v1/generate", {"prompt": "hi"}, headers={"Origin": PAGE}).status_code == 403


@pytest.mark.parametrize("allowed", [PAGE, "*"])
def test_cors_origins_lets_a_page_into_everything_but_the_admins_routes(stack, allowed):
    page = {"Origin": PAGE}
    with saved(stack, lambda: is_let_in(preflight(stack, "/v1/models")), cors_origins=[allowed], auth_required=True):
        for path in ("/v1/chat/completions", "/v1/messages", STREAM):
            answer = preflight(stack, path)
            assert (answer.status_code, answer.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
            assert answer.headers["Access-Control-Allow-Headers"] == "authorization, x-stainless-os"
        assert "DELETE" in preflight(stack, "/v1/responses/resp_1").headers["Access-Control-Allow-Methods"]
        with stack.chat(key="alice", headers=page, stream=True) as streamed, stack.chat(headers=page) as refused:
            assert (streamed.status_code, refused.status_code) == (200, 401)
            for response in (streamed, refused):
                assert (is_let_in(response), response.headers["Vary"]) == (True, "Origin")
                assert "X-Request-Id" in response.headers["Access-Control-Expose-Headers"]
        with open_socket(stack, origin=PAGE) as socket:
            assert text_in(ask(socket, prompt="hi", max_new_tokens=1, **{"X-API-KEY": "alice"})) == counting(1)
        assert is_let_in(preflight(stack, "/v1/models", PAGE + ".example.net")) == (allowed == "*")
        for path in ("/admin", "/admin/api/keys", "/%61dmin/api/keys", "//admin/api/keys"):
            assert not is_let_in(preflight(stack, path))
            assert stack.post(path, {}, headers=page).json()["error"]["code"] == "origin_not_allowed"


ROUTES = [STREAM, "/api/v1/generate", "/completion", "/v1/completions", "/api/generate", "/api/v1/model", "/tokenize"]
ROUTES += ["/api/extra/abort", "/api/extra/generate/check", "/api/extra/tokencount", "/api/v1/token-count", "socket"]
FIELDS = """prompt messages model memory genkey user action content text special options raw stream n api_type tools
    max_length max_tokens n_predict min_length stop stop_sequence seed top_k rep_pen rep_pen_range logit_bias grammar
    custom_token_bans do_sample ban_eos_token dry_sequence_breakers json_schema guided_json response_format
    chat_template_kwargs queue_updates X-API-KEY Authorization stream_options""".split()  # noqa: SIM905
VALUES = st.recursive(
    st.sampled_from(
        [None, True, False, 0, -1, 2, 1.5, 10**400, float("nan"), "", "x", "2", "[", "1e999", "²", "\ud83d"]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "1"]), inner),
    max_leaves=4,
)


def test_no_body_or_frame_gives_a_500(stack, backend):
    backend.routes["/tokenize"] = lambda call: call.json({"tokens": [5]})

    def one_token(call):
        if call.body.get("stream"):
            call.send("a", "stop")
            call.end()
        else:
            call.json({"choices": [{"text": "a", "finish_reason": "stop"}]})

    backend.script = one_token

    @settings(max_examples=600)
    @given(st.sampled_from(ROUTES), st.dictionaries(st.sampled_from(FIELDS), VALUES, min_size=1, max_size=2))
    def check(route, changes):
        body = {"prompt": "hi", "raw": True, "api_type": "ooba"} | changes
        if route == "socket":
            assert ask(socket, **body)[-1].get("status", 200) < 500
        else:
            response = session.post(stack.url + route, data=json.dumps(body), timeout=30)
            assert response.status_code < 500, response.text

    with requests.Session() as session, open_socket(stack) as socket:
        check()
    assert "Traceback" not in stack.logs

"""One joined worker serves as a configured backend would."""

import base64
import json
import threading

import pytest

from tests.support import batches
from tests.support.clients import content_of, events, read_until, send_raw, text_of
from tests.support.joining import start_worker, state_of, wait_joined
from tests.support.scripted import counting
from tests.support.waiting import wait_until

SETTINGS = {
    "auth_required": False,
    "aliases": {"qwen-alias": "m"},
    "timeouts": {"outage": 1, "lease": 10},
    "keys": [
        {"name": "careful", "key": "careful-key", "joined": False},
        {"name": "home", "key": "home-key", "overflow": False},
        {"name": "lab-only", "key": "lab-only-key", "overflow": False, "joined": True},
    ],
}


@pytest.fixture(scope="module")
def joined(module_rig, site):
    backend = module_rig.backend(models=("m", "qwen-1", "qwen-alias", "private"))
    secret = {"LLM_SERVER_BACKEND_KEY": "engines-own-key"}
    worker = start_worker(site.folder, site.url, backend.url, "desk", "--slots", "3", env=secret)
    try:
        yield backend, wait_joined(site, worker, "lab/desk")
    finally:
        worker.kill()
    assert "Traceback" not in worker.log


@pytest.fixture
def engine(site, joined):
    joined[0].forget()
    wait_until(lambda: site.get("/ready").ok)
    yield joined[0]
    site.wait_idle()
    site.forget_visits()


def test_chats_plain_and_streamed(site, engine):
    assert content_of(site.chat(model="m")) == counting(3)
    assert text_of(events(site.chat(model="m", stream=True, max_tokens=50))) == counting(50)


def test_only_the_tokens_models_are_listed_and_no_alias_is_displaced(site, engine, joined):
    assert sorted(state_of(site, "lab/desk")["contexts"]) == ["m", "qwen-1"]
    assert site.chat(model="private").status_code == 404
    wait_until(lambda: "Serving m, qwen-1 as lab/desk, with 3 slots" in joined[1].log)


def test_the_engine_gets_its_own_key_and_nothing_of_the_callers(site, engine):
    assert site.chat(model="m", key="lab-only-key", user="ada").ok
    assert engine.calls[0].headers["Authorization"] == "Bearer engines-own-key"
    assert "user" not in engine.calls[0].body


@pytest.mark.parametrize("key", ["careful-key", "home-key"])
def test_a_key_can_keep_its_prompts_off_joined_workers(site, engine, key):
    refused = site.chat(model="m", key=key)
    assert refused.status_code == 503
    assert "joined: false" in refused.text
    counted = site.post(
        "/v1/messages/count_tokens", {"model": "m", "messages": [{"role": "user", "content": "x"}]}, key=key
    )
    assert counted.json()["estimated"]
    assert not engine.calls


def test_its_slots_hold(site, engine, background):
    engine.script = lambda call: call.count(pace=0.02)
    replies = [background(site.chat, model="m", max_tokens=5) for _ in range(9)]
    assert {content_of(reply.result()) for reply in replies} == {counting(5)}
    assert engine.most_open == 3


def test_a_hang_up_reaches_the_engine(site, engine):
    engine.script = lambda call: call.count(before_token=lambda number: number == 1 and call.wait())
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "hi"}]}
    with send_raw(site.url, "/v1/chat/completions", body) as connection:
        read_until(connection, b" 0")
    wait_until(lambda: not engine.open_calls)


def test_an_engines_refusal_passes_through(site, engine):
    engine.script = lambda call: call.json({"error": {"message": "top_k is odd"}}, 400)
    refused = site.chat(model="m")
    assert refused.status_code == 400
    assert "top_k is odd" in refused.text


@pytest.mark.parametrize(("entry", "words"), [(b"[[]],", "objects"), (b"1,1,", "values"), (b'"\\n",', "values")])
def test_a_reply_that_would_swell_or_stall_the_front_is_refused(site, engine, entry, words):
    swelling = b'{"choices": [%b[]]}' % (entry * 1_000_001)
    engine.script = lambda call: call.json(swelling) if call.text == "swell" else call.count()
    refused = site.chat("swell", model="m", max_tokens=8)
    assert refused.status_code == 502
    assert f"over 2,000,000 {words}" in refused.text


def test_values_are_counted_afresh_for_each_event(site, engine):
    def script(call):
        for commas in json.loads(call.text):
            call.send("," * commas)
        call.send(finish="stop")
        call.end()

    engine.script = lambda call: script(call) if str(call.text).startswith("[") else call.count()
    assert text_of(events(site.chat("[1100000, 1100000]", model="m", stream=True))) == "," * 2_200_000
    assert "over 2,000,000 values" in site.chat("[3000000]", model="m", stream=True).text


def test_a_batch(site, engine):
    client = site.openai()
    batch = batches.ended(client, batches.start(client, [batches.chat_line(n, model="m") for n in range(10)]))
    assert [batches.text_in(line) for line in batches.lines_of(client, batch.output_file_id)] == [counting(3)] * 10


def test_a_large_prompt_and_a_large_reply_arrive_whole(site, engine):
    text = "".join(f"{number} " for number in range(300_000))
    engine.script = lambda call: call.json({"choices": [{"index": 0, "message": {"content": call.text}}]})
    assert content_of(site.chat(text, model="m", max_tokens=8)) == text


def test_an_unread_reply_holds_up_only_itself(site, engine, join, rig):
    speaker, written, piece = rig.backend(models=("qwen-voice", "qwen-chat")), [], bytes(range(256)) * 256

    def speak(call):
        for number in range(1000):
            call.write(piece, b"audio/mpeg")
            written.append(number)
        call.end(marker=False)

    speaker.script = lambda call: call.count() if call.is_chat else speak(call)
    speaker.routes["/v1/audio/speech"] = lambda call: speak(call) if call.body else call.json({}, 405)
    speaker.listing[0]["owned_by"] = "somebody"
    join(site, speaker, "voice")
    speech = site.post("/v1/audio/speech", {"model": "qwen-voice", "input": "hi", "voice": "a"}, stream=True)
    assert speech.status_code == 200, speech.text
    wait_until(lambda: len(written) > 64)
    for _ in range(10):
        assert text_of(events(site.chat(model="qwen-chat", stream=True))) == counting(3)
    assert len(written) < 1000
    assert speech.content == piece * 1000


def test_embeddings(site, join, rig):
    embedder = rig.backend(models=("its-name",), owner="somebody")
    usage = {"prompt_tokens": 2, "total_tokens": 2}
    embedder.script = lambda call: call.json({"data": [{"index": 0, "embedding": [0.0]}], "usage": usage})
    join(site, embedder, "embed", "--model", "qwen-embed=its-name", "--kind", "embedding")
    reply = site.post("/v1/embeddings", {"model": "qwen-embed", "input": "hi", "encoding_format": "base64"}).json()
    assert base64.b64decode(reply["data"][0]["embedding"]) == bytes(4)
    assert embedder.calls[-1].body["model"] == "its-name"


def test_an_upload_reaches_whisper_cpp_whole(site, join, rig):
    whisper, heard, sound = rig.backend(), [], bytes(range(256)) * 4096
    whisper.script = lambda call: call.json(b"File Not Found", 404)
    whisper.routes = {
        "/": lambda call: call.json(b'<title>Whisper.cpp Server</title><form action="/inference">'),
        "/health": lambda call: call.json({}),
        "/inference": lambda call: (heard.append(call.body), call.json({"text": "Hello"}, 200 if call.body else 400)),
    }
    join(site, whisper, "ears", "--model", "qwen-ears")
    assert site.openai().audio.transcriptions.create(model="qwen-ears", file=("a.wav", sound)).text == "Hello"
    assert heard[-1]["file"][0][2] == sound


def test_a_reply_is_paused_for_someone_else(site, engine, background):
    go_on = threading.Event()

    def script(call):
        is_held = call.text == "long" and not call.counted_so_far
        call.count(before_token=lambda number: is_held and number == 5 and call.wait(go_on))

    engine.script = script
    long = [site.chat("long", model="m", stream=True, max_tokens=40) for _ in range(3)]
    assert content_of(site.chat("short", model="m", key="lab-only-key")) == counting(3)
    go_on.set()
    assert [text_of(events(reply)) for reply in long] == [counting(40)] * 3
    assert any(call.counted_so_far for call in engine.calls)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "claimed",
    [
        {"prompt_tokens": 10**9},
        {"prompt_tokens": 10**15},
        {"prompt_tokens": -5},
        {"prompt_tokens": "many"},
        {"completion_tokens": 10**9},
        {"total_tokens": 10**9, "prompt_tokens_details": {"cached_tokens": 10**9}},
    ],
)
def test_counts_that_cannot_be_true_are_neither_charged_nor_shown(site, engine, stream, claimed):
    def script(call):
        usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10} | claimed
        if not call.body.get("stream"):
            return call.json({"choices": [{"index": 0, "message": {"content": "a b c"}}], "usage": usage})
        for word in "abc":
            call.send(word)
        call.send(finish="stop")
        call.send_usage(7, 3, **claimed)
        return call.end()

    engine.script = script
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = site.chat(model="m", max_tokens=8, **options)
    usage = (list(events(reply))[-2] if stream else reply.json())["usage"]
    assert 0 < usage["prompt_tokens"] < usage["total_tokens"] < 50
    assert "1000000000" not in json.dumps(usage)
    logged = wait_until(lambda: [line for line in site.logs.splitlines() if reply.headers["X-Request-Id"] in line])
    assert "1000000000" not in json.dumps(logged)


def test_a_tokens_workers_share_their_rows_of_usage(site, engine):
    assert site.chat(model="m").ok
    report = "/admin/api/usage?by=backend&backend=lab*"
    rows = wait_until(lambda: site.get(report, key=site.settings["admin_key"]).json()["usage"])
    assert [row["backend"] for row in rows] == ["lab/*"]


def test_the_admin_sees_it_and_it_is_neither_a_front_nor_a_daemon(site, engine):
    overview = site.get("/admin/api/overview", key=site.settings["admin_key"]).json()
    shown = next(backend for backend in overview["backends"] if backend["name"] == "lab/desk")
    assert shown["joined"] == "lab"
    assert shown["holder"]
    assert (overview["fronts"], overview["daemons"]) == (1, 1)
    assert site.leader().startswith("daemon")


def test_a_clients_traceparent_reaches_a_joined_engine(site, engine):
    traced = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "lab=7"}
    assert site.chat(model="m", headers=traced).ok
    assert {name: engine.calls[-1].headers[name] for name in traced} == traced

"""The official package transcribes, speaks and draws through the queue, on a scripted engine."""

import base64
import json
import random
import threading
import time

import openai
import pytest
import requests

from llm_server.queue import redis_keys
from tests.support.clients import send_raw
from tests.support.waiting import wait_until

KINDS = {"ears": "transcription", "voice": "speech", "brush": "image"}
AUDIO = b"RIFF\r\n--\r\n" + random.Random(1).randbytes(600_000)


@pytest.fixture(scope="module")
def _shared(module_rig):
    backend = module_rig.backend()
    entry = {"backend_url": backend.url, "concurrent_gens": 1, "kind": KINDS}
    entry["models"] = {name: f"their-{name}" for name in KINDS}
    keys = [{"name": name, "key": f"sk-{name}-0123456789abcdef"} for name in ("timed", "left")]
    return backend, module_rig.stack(entry, keys=keys, auth_required=False)


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


def speaking(stack, key="none"):
    return stack.openai(key).audio.speech.with_streaming_response.create(model="voice", input="Hi", voice="ada")


def tokens_today(stack, key):
    return stack.get("/v1/usage", key=key).json()["day"]["tokens"]


def test_kinds_come_from_the_config(stack):
    assert {model.id: model.kind for model in stack.openai().models.list()} == KINDS


@pytest.mark.parametrize("route", ["transcriptions", "translations"])
def test_a_file_and_its_fields_reach_the_engine_whole(stack, backend, route):
    backend.script = lambda call: call.json({"text": "Grüße"})
    reply = getattr(stack.openai().audio, route).create(
        model="ears", file=("größe.wav", AUDIO, "audio/wav"), temperature=0.2, extra_body={"hints": ["a", "é"]}
    )
    assert reply.text == "Grüße"
    assert backend.calls[0].path == f"/v1/audio/{route}"
    assert backend.calls[0].body == {
        "model": ["their-ears"],
        "temperature": ["0.2"],
        "hints[]": ["a", "é"],
        "file": [("größe.wav", "audio/wav", AUDIO)],
    }


def test_a_transcript_is_streamed_as_it_comes(stack, backend):
    heard = threading.Event()

    def script(call):
        call.write(event(type="transcript.text.delta", delta="One"))
        call.wait(heard)
        call.write(event(type="transcript.text.done", text="One"))
        call.end(marker=False)

    backend.script = script
    events = stack.openai().audio.transcriptions.create(model="ears", file=AUDIO, stream=True)
    assert next(events).delta == "One"
    heard.set()
    assert [each.text for each in events] == ["One"]


def test_a_streamed_text_transcript_comes_from_an_engine_that_cannot_stream(stack, backend):
    def script(call):
        if call.body["response_format"] == ["json"]:
            call.json({"text": "One"})
        else:
            call.write(b"One", b"text/plain")
            call.end(marker=False)

    backend.script = script
    events = stack.openai().audio.transcriptions.create(model="ears", file=AUDIO, stream=True, response_format="text")
    assert [each.type for each in events] == ["transcript.text.delta", "transcript.text.done"]


@pytest.mark.parametrize(("path", "form"), [("audio/speech", "wav"), ("images/generations", "b64_json")])
def test_the_format_that_was_asked_for_reaches_the_engine(stack, backend, path, form):
    backend.script = lambda call: call.json({"data": []})
    assert stack.post(f"/v1/{path}", {"input": "Hi", "prompt": "A cat", "response_format": form}).ok
    assert backend.calls[0].body["response_format"] == form


def test_a_broken_stream_of_events_ends_in_an_error(stack, backend):
    backend.script = lambda call: (call.write(event(type="transcript.text.delta", delta="One")), call.wait(seconds=0.1))
    with pytest.raises(openai.APIError, match="The backend failed"):
        list(stack.openai().audio.transcriptions.create(model="ears", file=AUDIO, stream=True))


def test_a_transcript_is_never_served_as_a_page(stack, backend):
    backend.script = lambda call: (call.write(b"<script>", b"text/html"), call.end(marker=False))
    response = requests.post(stack.url + "/v1/audio/transcriptions", files={"file": AUDIO}, timeout=60)
    assert response.text == "<script>"
    assert response.headers["Content-Type"] == "text/plain; charset=utf-8"


def test_speech_is_streamed_as_it_comes(stack, backend):
    heard = threading.Event()
    backend.script = lambda call: (
        call.write(b"ID3", b"audio/mpeg"),
        call.wait(heard),
        call.write(AUDIO * 3),
        call.end(marker=False),
    )
    with speaking(stack) as response:
        assert response.headers["Content-Type"] == "audio/mpeg"
        pieces = response.iter_bytes()
        assert next(pieces) == b"ID3"
        heard.set()
        assert b"".join(pieces) == AUDIO * 3


def test_speech_that_breaks_off_is_not_taken_for_whole_or_repeated(stack, backend):
    backend.script = lambda call: (call.write(b"ID3", b"audio/mpeg"), call.wait(seconds=0.1))
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        stack.post("/v1/audio/speech", {"input": "Hi"})
    assert len(backend.calls) == 1


def test_a_slow_listener_slows_the_engine_and_loses_nothing(stack, backend):
    sent = []

    def script(call):
        for _ in range(80):
            call.write(AUDIO, b"audio/pcm")
            sent.append(time.monotonic())
        call.end(marker=False)

    backend.script = script
    with speaking(stack) as response:
        wait_until(lambda: len(sent) > 8 and time.monotonic() - sent[-1] > 0.5, "the engine to be held up")
        assert len(sent) < 80
        stored = stack.redis.client.keys(redis_keys.BLOB + "*")
        assert sum(map(stack.redis.client.strlen, stored)) < 6 * 2**20
        assert response.read() == AUDIO * 80


def test_an_image_is_asked_for_as_base64_and_retried(stack, backend):
    picture = base64.b64encode(AUDIO * 2).decode()
    whole = json.dumps({"created": 1, "data": [{"b64_json": picture}]}).encode()
    backend.script = lambda call: (
        call.json(whole) if len(backend.calls) > 1 else call.write(whole[:-10], b"application/json")
    )
    reply = stack.openai().images.generate(model="brush", prompt="A cat", size="512x512")
    assert reply.data[0].b64_json == picture
    assert backend.calls[1].body["response_format"] == "b64_json"


def test_an_edit_carries_every_image_and_the_mask(stack, backend):
    backend.script = lambda call: call.json({"created": 1, "data": []})
    images = [(name, name.encode(), "image/png") for name in ("a.png", "b.png")]
    stack.openai().images.edit(model="brush", prompt="Join", n=2, image=images, mask=("m.png", b"m", "image/png"))
    sent = backend.calls[0].body
    assert [data for _, _, data in sent["image[]"]] == [b"a.png", b"b.png"]
    assert sent["mask"] == [("m.png", "image/png", b"m")]


def test_they_wait_for_a_slot_and_a_hang_up_frees_it(stack, backend, background):
    key = "sk-left-0123456789abcdef"
    backend.script = lambda call: call.wait() if "input" in call.body else call.json({"data": []})
    with send_raw(stack.url, "/v1/audio/speech", {"input": "Hi"}, {"Authorization": f"Bearer {key}"}):
        wait_until(lambda: backend.calls)
        drawn = background(stack.post, "/v1/images/generations", {"prompt": "A cat"})
        stack.wait_for_waiting(1)
    assert drawn.result().ok
    assert backend.most_open == 1
    wait_until(lambda: tokens_today(stack, key) > 0, "its slot time to be counted")


def test_slot_time_counts_as_fifty_tokens_a_second(stack, backend):
    key, began = "sk-timed-0123456789abcdef", time.monotonic()
    backend.script = lambda call: (call.wait(seconds=0.4), call.json({"data": []}))
    assert stack.post("/v1/images/generations", {"prompt": "A cat"}, key=key).ok
    seconds = time.monotonic() - began
    wait_until(lambda: tokens_today(stack, key))
    assert 20 <= tokens_today(stack, key) <= seconds * 50 + 1


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        *(("audio/speech", "input", "x" * 4097), ("audio/speech", "ref_audio", "https://example.invalid/a.wav")),
        *(("audio/speech", "model", "brush"), ("images/generations", "prompt", None)),
        *(("images/generations", "n", 11), ("images/generations", "size", "9000x9000")),
        *(("images/generations", "num_inference_steps", 10**6), ("images/generations", "response_format", "url")),
    ],
)
def test_a_bad_field_is_named(stack, path, field, value):
    response = stack.post(f"/v1/{path}", {"input": "Hi", "prompt": "A cat", field: value})
    assert response.status_code == 400
    assert response.json()["error"]["param"] == field


@pytest.mark.parametrize(
    ("sent", "complaint"),
    [
        ({"json": {"file": "x"}}, "as multipart/form-data"),
        ({"files": {"audio": b"x"}}, "'file' must be a file"),
        ({"files": {"file": b""}}, "not empty"),
        ({"files": [("file", b"x")] * 101}, "100"),
        ({"data": b"--b\r\nhalf", "headers": {"Content-Type": "multipart/form-data; boundary=b"}}, "multipart"),
    ],
)
def test_a_bad_upload_is_explained(stack, sent, complaint):
    response = requests.post(stack.url + "/v1/audio/transcriptions", **sent, timeout=60)
    assert response.status_code in (400, 413)
    assert complaint in response.text

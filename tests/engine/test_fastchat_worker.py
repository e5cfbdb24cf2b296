import base64
import json
import queue
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import openai
import pytest
import requests

from llm_server.engine.http.conversations import load_conversation
from tests.engine.helpers import endless_stream
from tests.support.real_engines import (
    bundled_engine,
    fastchat_api_server,
    fastchat_controller,
    fastchat_python,
)
from tests.support.waiting import free_port, wait_until


@pytest.fixture
def post(scripted_server):
    return lambda path, **body: requests.post(scripted_server.url + path, json=body or None)


def frames(response):
    assert response.status_code == 200
    assert response.content.endswith(b"\0")
    return [json.loads(frame) for frame in response.content[:-1].split(b"\0")]


def test_frames_hold_all_the_text_so_far(post):
    received = frames(post("/worker_generate_stream", prompt="Say ", max_new_tokens=3, top_k=-1, stop=None))
    assert [frame["text"] for frame in received] == ["Say H", "Say H", "Say Hé"]
    assert [frame["finish_reason"] for frame in received] == [None, None, "length"]
    assert {frame["error_code"] for frame in received} == {0}
    assert received[-1]["usage"] == {"prompt_tokens": 4, "completion_tokens": 3, "total_tokens": 7}
    assert post("/worker_generate", prompt="Say ", max_new_tokens=3).json() == received[-1]
    assert post("/worker_generate", prompt="Say ", echo=False, stop=",").json()["text"] == "Hé🙂"


@pytest.mark.parametrize(
    ("body", "code"),
    [({"prompt": "x" * 300}, 40303), ({"prompt": 1}, 40001), ({"prompt": "x", "images": ["y"]}, 40001)],
)
def test_a_failure_is_an_error_code_in_a_200(post, body, code):
    plain = post("/worker_generate", **body)
    assert (plain.status_code, plain.json()["error_code"]) == (200, code)
    assert frames(post("/worker_generate_stream", **body)) == [plain.json()]


def test_the_small_routes(post):
    status = {"model_names": ["tiny", "org/other"], "speed": 1, "queue_length": 0, "slots": 8}
    assert post("/worker_get_status").json() == status
    assert post("/model_details").json() == {"context_length": 256}
    assert post("/count_token", prompt="é").json() == {"count": 2, "error_code": 0}
    conversation = post("/worker_get_conv_template").json()["conv"]
    assert (len(conversation), conversation["sep_style"], conversation["sep"]) == (11, 9, "<|im_end|>")


def test_embeddings(post):
    floats = post("/worker_get_embeddings", input=["a", "bc"], encoding_format=None).json()
    packed = post("/worker_get_embeddings", input=["a", "bc"], encoding_format="base64").json()
    assert floats["token_num"] == 3
    assert [list(np.frombuffer(base64.b64decode(text), "<f4")) for text in packed["embedding"]] == floats["embedding"]


@contextmanager
def scripted_controller(port, answer):
    """Yields a function that waits for the next call and returns its path, body and Authorization header."""
    calls = queue.Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, reply = answer(self.path)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply)
            calls.put((self.path, body, self.headers["Authorization"]))

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield lambda: calls.get(timeout=20)
        finally:
            server.shutdown()


def test_registration_outlasts_an_absent_a_refusing_and_a_forgetful_controller(random_model):
    port = free_port()
    controller = f"http://worker:controller-secret@127.0.0.1:{port}"
    answers = [(401, b""), (200, b"null"), (200, b"<html>"), (200, b'{"exist": true}'), (200, b'{"exist": false}')]
    arguments = ("--model", random_model, "--token-budget", 1_000_000, "--controller", controller, "--heartbeat", 0.05)
    with bundled_engine(*arguments) as engine, endless_stream(engine) as stream:
        lines = stream.iter_lines()
        next(lines)
        wait_until(lambda: "trying again" in engine.log())
        with scripted_controller(port, lambda path: answers.pop(0) if answers else (200, b"null")) as next_call:
            paths, bodies, credentials = zip(*(next_call() for _ in range(6)), strict=True)
        assert paths == ("/register_worker",) * 2 + ("/receive_heart_beat",) * 3 + ("/register_worker",)
        assert (bodies[1]["worker_name"], bodies[1]["worker_status"]["model_names"]) == (engine.url, ["smol"])
        assert bodies[3] == {"worker_name": engine.url, "queue_length": 1}
        assert set(credentials) == {"Basic " + base64.b64encode(b"worker:controller-secret").decode()}
        assert "registration key" in engine.log()
        assert "controller-secret" not in engine.log()


def test_a_keyed_engine_registers_an_address_that_lets_the_controller_in(random_model):
    port = free_port()
    with (
        scripted_controller(port, lambda path: (200, b"null")) as next_call,
        bundled_engine(
            "--model", random_model, "--controller", f"http://127.0.0.1:{port}", "--key", "a:b@/%41"
        ) as engine,
    ):
        assert requests.post(next_call()[1]["worker_name"] + "/worker_get_status").status_code == 200
        assert requests.post(engine.url + "/worker_get_status").status_code == 401


def test_a_conversation_template_can_come_from_a_file(tmp_path):
    (tmp_path / "mine.json").write_text('{"roles": ["Q", "A"], "sep_style": 1}')
    conversation = load_conversation(str(tmp_path / "mine.json"))
    assert (conversation["name"], conversation["roles"], len(conversation)) == ("mine", ["Q", "A"], 11)


@pytest.mark.large
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_fastchats_own_controller_and_api_server_use_the_engine():
    port = free_port()
    question = [{"role": "user", "content": "What is the capital of France?"}]

    def is_listed():
        return requests.post(f"http://127.0.0.1:{port}/list_models").json() == {"models": ["smol"]}

    with bundled_engine("--controller", f"http://127.0.0.1:{port}", "--heartbeat", 0.2, "--key", "secret"):
        with fastchat_controller(port):
            wait_until(is_listed)
        with fastchat_controller(port) as controller, fastchat_api_server(controller.url) as api:
            wait_until(is_listed)
            client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0)
            assert [model.id for model in client.models.list()] == ["smol"]
            options = {"model": "smol", "temperature": 0, "max_tokens": 7}
            reply = client.chat.completions.create(messages=question, **options)
            assert reply.choices[0].message.content == "The capital of France is Paris."
            assert reply.usage.completion_tokens == 7
            chunks = client.chat.completions.create(messages=question, stream=True, **options)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.choices[0].message.content
            assert "Paris" in client.completions.create(prompt="The capital of France is", **options).choices[0].text
            vectors = client.embeddings.create(model="smol", input=["one", "two"]).data
            assert [len(vector.embedding) for vector in vectors] == [576, 576]


@pytest.mark.large
@pytest.mark.timeout(900)
def test_built_in_templates_make_the_prompts_that_fastchats_own_make():
    theirs = {"chatml": "qwen-7b-chat"} | {
        name: name for name in ("llama-2", "mistral", "vicuna_v1.1", "zephyr", "raw")
    }
    program = """if True:
        import json, sys
        from fastchat.conversation import Conversation, get_conv_template
        for name, fields in json.load(sys.stdin).items():
            for conversation in (get_conv_template(name), Conversation(**fields)):
                conversation.set_system_message("Be brief.")
                for turn, text in enumerate(["One", "Two", "Three", None]):
                    conversation.append_message(conversation.roles[turn % 2], text)
                print(repr(conversation.get_prompt()))
    """
    templates = json.dumps({name: load_conversation(ours) for ours, name in theirs.items()})
    prompts = subprocess.check_output([fastchat_python(), "-c", program], input=templates, text=True).splitlines()
    assert len(prompts) == 12
    assert prompts[0::2] == prompts[1::2]

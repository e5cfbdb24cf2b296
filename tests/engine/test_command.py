import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests
from click.testing import CliRunner
from werkzeug import Request, Response
from werkzeug.serving import make_server

from llm_server.cli.engine import DEFAULT_MODEL, engine
from llm_server.engine import Engine, EngineError, EngineOptions
from tests.engine.helpers import endless_stream, last_event
from tests.engine.tiny_model import write_tiny_model
from tests.support.installs import REPOSITORY
from tests.support.real_engines import bundled_engine
from tests.support.waiting import wait_until


def failure_of(*arguments, without=(), environment=None):
    """What the command prints when it fails, in a process that cannot import the modules in `without`."""
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({without})); from llm_server.cli.engine import engine; engine()"
    )
    command = [sys.executable, "-c", program, "--port", "0", *map(str, arguments)]
    result = subprocess.run(
        command, cwd=REPOSITORY, env=os.environ | (environment or {}), capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


def test_the_key_guards_everything_but_health_and_is_never_logged(scripted_model):
    with bundled_engine("--model", scripted_model, environment={"LLM_SERVER_ENGINE_KEY": "s3cret"}) as server:
        assert requests.get(f"{server.url}/health").status_code == 200
        for header in ("", "Bearer", "Bearer wrong", "Bearer é", "Basic !é", "s3cret"):
            for path in ("/v1/models", "/tokenize", "/worker_generate_stream", "/worker_get_status"):
                assert requests.post(server.url + path, headers={"Authorization": header}).status_code == 401
        assert requests.get(f"{server.url}/v1/models", headers={"Authorization": "Bearer s3cret"}).status_code == 200
        with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as malformed:
            malformed.sendall(b"GET /v1/models HTTP/1.1\r\nAuthorization: Bearer s3cret\x01\r\n\r\n")
            assert b" 400 " in malformed.recv(100)
        assert "s3cret" not in server.log()


def test_no_key_opens_an_engine_beyond_loopback(scripted_model):
    with bundled_engine("--model", scripted_model, "--host", "0.0.0.0", "--no-key") as server:
        assert requests.get(f"{server.url}/v1/models").status_code == 200


def test_beyond_loopback_an_engine_that_registers_answers_only_its_proxy(scripted_model, rig):
    stack = rig.stack(registration_key="joining")
    controller = stack.url.replace("//", "//worker:joining@")
    with bundled_engine("--model", scripted_model, "--host", "0.0.0.0", "--controller", controller) as server:
        assert requests.get(f"{server.url}/v1/models").status_code == 401
        wait_until(lambda: stack.post("/v1/completions", {"prompt": " ", "max_tokens": 1}).ok, "the proxy to use it")


def test_sigterm_ends_open_streams_with_an_error_and_exits_cleanly(random_model):
    with (
        bundled_engine("--model", random_model, "--token-budget", 1_000_000) as server,
        endless_stream(server) as stream,
    ):
        lines = stream.iter_lines()
        next(lines)
        server.process.terminate()
        assert last_event(lines)["error"]["message"] == "The engine is shutting down."
        assert server.process.wait(10) == 0
        assert len(server.log().splitlines()) == 1


def test_a_cached_model_starts_without_the_hub(tmp_path):
    cached = tmp_path / f"models--{DEFAULT_MODEL.replace('/', '--')}"
    write_tiny_model(cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    environment = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with bundled_engine("--model", DEFAULT_MODEL, "--model-names", "", environment=environment) as server:
        assert requests.get(f"{server.url}/v1/models").json()["data"][0]["id"] == DEFAULT_MODEL
        assert "a small model for trying things out" in server.log()
        assert "Downloading" not in server.log()
    assert "is not cached" in failure_of("--model", "org/other", environment=environment)


@pytest.fixture
def mirror(tmp_path):
    """A hub that serves the model org/tiny file by file, lists nothing, and answers the rest with a bare 404."""
    folder, failing = Path(write_tiny_model(tmp_path / "tiny")), set()

    @Request.application
    def serve(request):
        path = folder / re.sub(r"^/org/tiny/resolve/\w+/", "", request.path).lstrip("/")
        if not path.is_file():
            return Response(status=403 if path.name in failing else 404)
        etag = hashlib.sha1(path.read_bytes()).hexdigest()
        return Response(path.read_bytes(), headers={"ETag": f'"{etag}"', "X-Repo-Commit": "0" * 40})

    server = make_server("127.0.0.1", 0, serve)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.port}", "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    yield hub, failing
    server.shutdown()


def test_a_model_comes_from_a_mirror_that_cannot_list_its_files(mirror):
    hub, _ = mirror
    with bundled_engine("--model", "org/tiny", "--model-names", "", environment=hub) as server:
        reply = requests.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 1})
        assert reply.json()["model"] == "org/tiny"
    assert "Check the name" in failure_of("--model", "org/other", environment=hub)


def test_an_optional_file_that_the_hub_failed_to_send_is_not_taken_for_absent(mirror):
    hub, failing = mirror
    failing.add("chat_template.jinja")
    assert "did not supply it" in failure_of("--model", "org/tiny", environment=hub)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_stalled_download_at_once(tmp_path, number):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(60)
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        environment = os.environ | hub | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-c", "from llm_server.cli.engine import engine; engine()", "--port", "0"]
        process = subprocess.Popen(command, cwd=REPOSITORY, env=environment)
        try:
            with silent_hub.accept()[0]:
                process.send_signal(number)
                assert process.wait(10) == 0
        finally:
            process.kill()


def test_a_missing_extra_is_named(random_model, tmp_path):
    assert "pip install '.[engine]'" in failure_of(without=["numpy"])
    assert "pip install '.[ray]'" in failure_of("--model", random_model, "--ray", without=["ray"])
    other_family = write_tiny_model(tmp_path, model_type="gpt2")
    assert "pip install '.[transformers]'" in failure_of("--model", other_family, without=["torch"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model", "./absent"], "is not a folder"),
        (["--controller", "host:8400"], "--controller must be a URL"),
        (["--worker-address", "http://"], "--worker-address must be a URL"),
        (["--conv-template", "absent"], "one of: chatml"),
        (["--model", "./absent", "--host", "0.0.0.0"], "Set --key, or let everyone in with --no-key"),
        (["--model", "./absent", "--host", "0.0.0.0", "--key", ""], "Set --key"),
        (["--model", "./absent", "--key", "$ENGINE_KEY"], "--key is a placeholder"),
        (["--token-budget", "5"], "at least 32"),
    ],
)
def test_a_bad_flag_is_refused(arguments, words):
    assert words in failure_of(*arguments)


def test_a_taken_port_is_refused_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Change --host or --port" in failure_of("--model", "./absent", "--port", taken.getsockname()[1])


@pytest.mark.parametrize(
    ("file_name", "content", "words"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "cut short", "is damaged"),
        ("tokenizer.json", "{}", "not a usable tokenizer"),
        ("config.json", "{", "not valid JSON"),
        ("config.json", "[]", "must hold a JSON object"),
        ("config.json", '{"model_type": "llama"}', "lacks 'max_position_embeddings'"),
        ("config.json", '{"model_type": "llama", "rope_scaling": {"type": "yarn"}}', "lacks yarn position scaling"),
        ("modules.json", json.dumps([{"type": "models.Dense"}]), "Dense stage"),
    ],
)
def test_a_broken_model_is_explained(tmp_path, file_name, content, words):
    path = Path(write_tiny_model(tmp_path), file_name)
    path.write_text(content) if content else path.unlink()
    with pytest.raises(EngineError, match=words):
        Engine(EngineOptions(str(tmp_path), "numpy"))


def test_every_flag_is_documented():
    manual = (REPOSITORY / "docs/bundled-engine.md").read_text()
    assert [option.opts[0] for option in engine.params if f"`{option.opts[0]}" not in manual] == []
    assert CliRunner().invoke(engine, ["--help"]).exit_code == 0

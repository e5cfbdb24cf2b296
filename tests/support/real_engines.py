"""Real inference servers on free loopback ports. Each installs what it needs, computes on one thread and is stopped."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import requests

from tests.support.installs import REPOSITORY, conda_env, gguf_model, model_folder, python_env
from tests.support.waiting import free_port

MODEL = "smol"
START_SECONDS = 180

# The last assistant message stays open, so that Ollama continues it.
OLLAMA_TEMPLATE = (
    "{{ range $index, $message := .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    "{{ if gt (len (slice $.Messages $index)) 1 }}<|im_end|>\n"
    '{{ else if ne .Role "assistant" }}<|im_end|>\n<|im_start|>assistant\n{{ end }}{{ end }}'
)


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen
    folder: Path

    def log(self) -> str:
        return (self.folder / "output.log").read_text(errors="replace")


@contextmanager
def llama_server(slots=2, context=4096, extra_args=(), model=None):
    """llama.cpp's server. Its slots share `context` equally. With None it has its default four, on one pool."""
    port = free_port()
    command = llama_command(port, slots, context, "-m", model or gguf_model(), "--alias", MODEL, "--metrics")
    with _running([*command, *extra_args], port, "GET /health") as server:
        yield server


def llama_command(port, slots, context, *more):
    program = conda_env("llama.cpp", "llama.cpp * cpu*") / "bin/llama-server"
    return [
        str(word) for word in (program, "-t", 1, "-np", slots or -1, "-c", context, "--offline", *_address(port), *more)
    ]


@contextmanager
def llama_router(names, slots=2, context=1024):
    """llama.cpp's server in router mode, with room for one of these models at a time."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            Path(folder, f"{name}.gguf").symlink_to(gguf_model())
        command = llama_command(port, slots, context, "--models-dir", folder, "--models-max", 1)
        with _running(command, port, "GET /health") as server:
            yield server


@contextmanager
def whisper_server(model, *more):
    """It hears only five seconds at a time, and is that much quicker."""
    program, port = conda_env("whisper.cpp", "whisper.cpp") / "bin/whisper-server", free_port()
    with _running(
        [
            program,
            "-m",
            model,
            "-t",
            1,
            "--audio-ctx",
            256,
            "--no-fallback",
            "--no-language-probabilities",
            *more,
            *_address(port),
        ],
        port,
        "GET /health",
    ) as server:
        yield server


@contextmanager
def ollama(slots=2, context=2048, names=(MODEL,)):
    """Ollama with room for one of these models, which it loads at the first request."""
    program = conda_env("ollama", "ollama * cpu*") / "bin/ollama"
    weights, port = gguf_model(), free_port()
    with tempfile.TemporaryDirectory() as home:
        settings = {
            "HOME": home,
            "OLLAMA_MODELS": f"{home}/models",
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
            "OLLAMA_NUM_PARALLEL": str(slots),
            "OLLAMA_CONTEXT_LENGTH": str(context),
        }
        recipe = Path(home, "Modelfile")
        with _running([program, "serve"], port, "GET /", settings) as server:
            for number, name in enumerate(names):
                if number:  # models with the same weights would share one runner
                    data = gguf_model().read_bytes()
                    (weights := Path(home, "other.gguf")).write_bytes(
                        data[:-4] + bytes([data[-4] ^ number]) + data[-3:]
                    )
                parameters = "PARAMETER num_thread 1\nPARAMETER stop <|im_end|>"
                recipe.write_text(f'FROM {weights}\n{parameters}\nTEMPLATE """{OLLAMA_TEMPLATE}"""\n')
                create = [program, "create", name, "-f", recipe]
                subprocess.run(create, env=os.environ | settings, check=True, capture_output=True)
            yield server


@contextmanager
def fastchat_controller(port=None):
    port = port or free_port()
    with _running([*_fastchat("controller"), *_address(port)], port, "GET /test_connection") as server:
        yield server


@contextmanager
def fastchat_worker(controller_url=None, slots=2, extra_args=(), environment=None):
    """FastChat's own model worker. Without a controller it registers nowhere."""
    port = free_port()
    command = [
        *_fastchat("model_worker"),
        *_address(port),
        *("--worker-address", f"http://127.0.0.1:{port}"),
        *(("--controller-address", controller_url) if controller_url else ("--no-register",)),
        *("--model-path", model_folder(), "--model-names", MODEL, "--device", "cpu"),
        *("--conv-template", "qwen-7b-chat", "--limit-worker-concurrency", slots),  # a short ChatML template
        *extra_args,
    ]
    with _running(command, port, "POST /worker_get_status", environment) as server:
        yield server


@contextmanager
def fastchat_api_server(controller_url):
    port = free_port()
    command = [*_fastchat("openai_api_server"), *_address(port), "--controller-address", controller_url]
    with _running(command, port, "GET /openapi.json") as server:
        yield server


@contextmanager
def bundled_engine(*args, python=sys.executable, environment=None):
    """`llm-server engine` with the chat model named `smol`. `args` come last, so they override those."""
    port = free_port()
    command = [python, "-c", "from llm_server.cli.engine import engine; engine()", *_address(port)]
    command += ["--model", model_folder(), "--model-names", MODEL, *args]
    with _running(command, port, "GET /health", {"PYTHONPATH": str(REPOSITORY), **(environment or {})}) as server:
        yield server


def _address(port):
    return "--host", "127.0.0.1", "--port", port


def _fastchat(module):
    return fastchat_python(), "-m", f"fastchat.serve.{module}"


def fastchat_python():
    # FastChat's API server cannot stream under pydantic 2.
    folder = python_env(
        "fastchat",
        *("fschat==0.2.36", "torch==2.13.0", "transformers==4.46.3", "peft==0.13.2", "pydantic<2", "fastapi<0.126"),
        *("accelerate", "protobuf", "sentencepiece"),
    )
    return folder / "bin/python"


@contextmanager
def _running(command, port, probe, environment=None, start_seconds=START_SECONDS):
    quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/output.log", "wb") as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=folder,
            env=os.environ | quiet | (environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            server = Server(f"http://127.0.0.1:{port}", process, Path(folder))
            _wait_until_ready(server, *probe.split(), start_seconds)
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # whatever it started, too
            process.wait()


def _wait_until_ready(server, method, path, seconds):
    deadline = time.monotonic() + seconds
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(requests.RequestException):
            if requests.request(method, server.url + path, timeout=5).ok:
                return
        time.sleep(0.1)
    raise RuntimeError(f"{server.process.args[:3]} did not become ready:\n{server.log()[-4000:]}")

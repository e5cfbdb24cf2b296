"""Real vLLM and SGLang, from their makers' wheels, on a CPU. The install is 7 GB, and a start takes a minute or two."""

import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.installs import _cached, _run, model_folder
from tests.support.real_engines import MODEL, _address, _running
from tests.support.waiting import free_port

CONTEXT = 2048
START_SECONDS = 600
SHIMS = Path(__file__).with_name("cpu_shims")
_ENGINES = ("vllm==0.35.0", "sglang==1.0.1")
_ENVIRONMENT = {"PYTHONPATH": str(SHIMS), "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "GLOO_SOCKET_IFNAME": "lo"}
_ENVIRONMENT |= {"PYTHONDONTWRITEBYTECODE": ""}  # the install compiles nothing, so the first start must keep its work


def _python():
    def install(folder):
        pip = (folder / "bin/python", "-m", "pip", "install", "-q", "--no-compile")
        _run(sys.executable, "-m", "venv", folder)
        _run(*pip, "-r", SHIMS / "requirements.txt")
        _run(*pip, "--no-deps", *_ENGINES)

    recipe = (sys.version, *_ENGINES, (SHIMS / "requirements.txt").read_text())
    return _cached("python/gpu-engines", recipe, install) / "bin/python"


@contextmanager
def vllm(model=None, extra_args=()):
    """Its development routes are on, for /pause."""
    port = free_port()
    command = [
        *(_python(), SHIMS / "vllm_on_cpu.py", "serve", model or model_folder(), "--served-model-name", MODEL),
        *(*_address(port), "--worker-cls", "transformers_worker.Worker", "--enforce-eager", "--dtype", "float32"),
        *("--block-size", 32, "--max-model-len", CONTEXT, "--enable-prompt-tokens-details"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", *extra_args),
    ]
    settings = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "VLLM_PORT": str(free_port())}
    settings |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with _running(command, port, "GET /health", _ENVIRONMENT | settings, START_SECONDS) as server:
        yield server


@contextmanager
def sglang(model=None, extra_args=()):
    port = free_port()
    command = [
        *(_python(), "-m", "sglang.launch_server", "--model-path", model or model_folder()),
        *("--served-model-name", MODEL, *_address(port), "--nccl-port", free_port(), "--device", "cpu"),
        *("--attention-backend", "torch_native", "--dtype", "float32", "--context-length", CONTEXT),
        *("--max-total-tokens", 4 * CONTEXT, "--disable-overlap-schedule", "--enable-cache-report"),
        *("--sleep-on-idle", "--tool-call-parser", "qwen", *extra_args),
    ]
    settings = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "HOST_IP": "127.0.0.1"}
    settings |= {"TORCHDYNAMO_DISABLE": "1"}
    with _running(command, port, "GET /ready", _ENVIRONMENT | settings, START_SECONDS) as server:
        yield server

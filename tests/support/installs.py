"""Programs and models that tests and benchmarks need, installed once into a cache that parallel runs share."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTALL_SECONDS = 1800

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def cache_folder() -> Path:
    return Path(os.environ.get("LLM_SERVER_TEST_CACHE") or REPOSITORY / ".cache").resolve()


def conda_env(name: str, *specs: str) -> Path:
    """The folder of an environment with these conda-forge packages; their programs are in its bin/."""

    def install(folder: Path) -> None:
        _run(sys.executable, REPOSITORY / "tools/conda_forge.py", folder, *specs)

    return _cached(f"conda/{name}", specs, install)


def program(name: str) -> str:
    """The program on PATH, or else conda-forge's."""
    return shutil.which(name) or str(conda_env(name, name) / "bin" / name)


def python_env(name: str, *requirements: str) -> Path:
    """The folder of a virtual environment with these requirements; its interpreter is bin/python."""

    def install(folder: Path) -> None:
        _run(sys.executable, "-m", "venv", folder)
        _run(folder / "bin/python", "-m", "pip", "install", "-q", "--no-compile", *requirements)

    return _cached(f"python/{name}", (sys.version, *requirements), install)


def extras_python() -> Path:
    """An interpreter that has the bundled engine's `transformers` and `ray` extras."""
    requirements = ("torch==2.13.0", "transformers>=5", "ray", "aiohttp", "click", "jinja2", "ujson")
    return python_env("transformers", *requirements) / "bin/python"


def model_folder(name: str = CHAT_MODEL) -> Path:
    """A folder with a Hugging Face model's safetensors weights, configuration and tokenizer."""

    def install(folder: Path) -> None:
        from llm_server.engine.model_files import SMALL_FILES, download_file

        for file_name in ("config.json", *SMALL_FILES, *extras):
            download_file(name, file_name, local_dir=folder)
        assert download_file(name, "model.safetensors", local_dir=folder), f"Hugging Face has no weights for {name}"

    extras = ("special_tokens_map.json", "preprocessor_config.json", "sentence_bert_config.json")
    return _cached(f"models/{name.rpartition('/')[2]}", (name, *extras), install)


def gguf_model() -> Path:
    """The chat model as one GGUF file, for llama-server and Ollama."""
    file_name = "smol-q8_0.gguf"

    def install(folder: Path) -> None:
        from tests.support.gguf_conversion import convert

        folder.mkdir()
        convert(model_folder(), folder / file_name)

    return _cached("models/gguf", (CHAT_MODEL, file_name), install) / file_name


def path_with_node() -> str:
    """A value for PATH under which `node` and `npm` run."""
    if shutil.which("node") and shutil.which("npm"):
        return os.environ["PATH"]
    return f"{conda_env('nodejs', 'nodejs>=22') / 'bin'}{os.pathsep}{os.environ['PATH']}"


def node_modules(name: str, *packages: str) -> Path:
    def install(folder: Path) -> None:
        options = ("--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier")
        _run("env", f"PATH={path_with_node()}", "npm", "install", "--prefix", folder, *options, *packages)

    return _cached(f"node/{name}", packages, install) / "node_modules"


def _cached(name: str, recipe: tuple[str, ...], install: Callable[[Path], None]) -> Path:
    """Install in place, since environments cannot be moved; the stamp tells a finished install from a broken one."""
    folder = cache_folder() / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    stamp, wanted = folder / ".installed", "\n".join((str(folder), *recipe))
    with _off_the_tests_clock(), open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            stamp.write_text(wanted)
    return folder


@contextlib.contextmanager
def _off_the_tests_clock() -> Iterator[None]:
    """An install has a time limit of its own. pytest-timeout's alarm then goes on from where it was."""
    left, _ = signal.getitimer(signal.ITIMER_REAL)
    signal.setitimer(signal.ITIMER_REAL, left and INSTALL_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, left)


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise RuntimeError(f"`{' '.join(map(str, command))}` failed:\n{result.stdout[-4000:]}")

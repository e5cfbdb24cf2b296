"""Finds a model's folder, downloading it the first time, and reads its JSON files."""

import json
import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, tqdm

from llm_server.engine.errors import EngineError

log = logging.getLogger(__name__)

# With the safetensors weights, all that is downloaded: no pickles and no code.
SMALL_FILES = (
    "model.safetensors.index.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "modules.json",
    "1_Pooling/config.json",
)


def find_model(name: str) -> Path:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")):
            raise EngineError(f"{name} is not a folder. Give a Hugging Face name or a folder with safetensors weights.")
        folder = _from_cache(name) or _download(name)
    if missing := _missing_files(folder):
        raise EngineError(f"{name} has no {', '.join(missing)}. The engine needs a model in Hugging Face's format.")
    return folder


def read_json(path: Path, kind: type = dict) -> Any:
    """The file's object or list; an absent file counts as an empty one."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return kind()
    except OSError as error:
        raise EngineError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise EngineError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, kind):
        raise EngineError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}.")
    return content


def weight_files(folder: Path) -> list[Path]:
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    return [folder / name for name in sorted(set(shards)) or ["model.safetensors"]]


def _missing_files(folder: Path) -> list[str]:
    needed = [folder / "config.json", folder / "tokenizer.json", *weight_files(folder)]
    return [path.name for path in needed if not path.exists()]


def _from_cache(name: str) -> Path | None:
    """A whole cached copy is used without asking the hub, so a start needs no network."""
    try:
        folder = Path(snapshot_download(name, allow_patterns=list(SMALL_FILES), local_files_only=True))
    except (OSError, ValueError):
        return None
    return None if _missing_files(folder) else folder


def _download(name: str) -> Path:
    log.info("Downloading %s from Hugging Face", name)
    try:
        # Weights come last: whole weights then prove that the optional small files are there too.
        folder = Path(snapshot_download(name, allow_patterns=list(SMALL_FILES), tqdm_class=_progress_bar(shown=False)))
        for path in weight_files(folder):
            with suppress(RemoteEntryNotFoundError):  # the caller names what is missing
                hf_hub_download(name, path.name, revision=folder.name, tqdm_class=_progress_bar(shown=True))
        return folder
    except LocalEntryNotFoundError as error:
        raise EngineError(
            f"{name} is not cached, and Hugging Face did not supply it. Check the name and the network, "
            "or give a folder as the model."
        ) from error
    except Exception as error:  # the hub raises its HTTP library's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        raise EngineError(
            f"Could not download {name}: {reason} Check the name; a gated model needs HF_TOKEN."
        ) from error


def _progress_bar(shown: bool) -> Any:
    """The hub's own choice is three bars on a terminal, and no count of bytes in a pipe."""

    class ProgressBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            hidden = not shown or are_progress_bars_disabled()
            options.update(disable=hidden, mininterval=0.2 if sys.stderr.isatty() else 5)
            tqdm_init: Any = super().__init__
            tqdm_init(*arguments, **options)

    return ProgressBar

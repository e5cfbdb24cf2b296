"""Finds a model's folder, downloading it the first time, and reads its JSON files."""

import json
import logging
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from llm_server.engine.errors import EngineError

log = logging.getLogger(__name__)

# Data only: no pickled weights and no code.
WANTED_FILES = (
    "model*.safetensors",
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


def read_json(path: Path) -> Any:
    """The file's content; an absent file counts as an empty object."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise EngineError(f"{path} is not valid JSON: {error}") from error


def weight_files(folder: Path) -> list[Path]:
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    return [folder / name for name in sorted(set(shards)) or ["model.safetensors"]]


def _missing_files(folder: Path) -> list[str]:
    needed = [folder / "config.json", folder / "tokenizer.json", *weight_files(folder)]
    return [path.name for path in needed if not path.exists()]


def _from_cache(name: str) -> Path | None:
    """A whole cached copy is used without asking the hub, so a start needs no network."""
    try:
        folder = Path(snapshot_download(name, allow_patterns=list(WANTED_FILES), local_files_only=True))
    except (OSError, ValueError):
        return None
    return None if _missing_files(folder) else folder


def _download(name: str) -> Path:
    log.info("Downloading %s from Hugging Face", name)
    try:
        # Weights come last: whole weights then prove that the optional small files are there too.
        snapshot_download(name, allow_patterns=[file for file in WANTED_FILES if not file.endswith(".safetensors")])
        return Path(snapshot_download(name, allow_patterns=list(WANTED_FILES)))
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

"""Finds a model's folder, downloading it the first time, and reads its JSON files."""

import json
import logging
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, tqdm

from llm_server.engine.errors import EngineError

log = logging.getLogger(__name__)

# With config.json and the safetensors weights, all that is downloaded: no pickles and no code.
SMALL_FILES = (
    "model.safetensors.index.json",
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


def download_file(model: str, file_name: str, **options: Any) -> Path | None:
    """Fetches one file by its name, since some mirrors cannot list a model's files. None if the model has no such file.

    Any other failure is raised: a chat template that was skipped for a timeout would change every reply.
    """
    try:
        return Path(hf_hub_download(model, file_name, **options))
    except EntryNotFoundError as error:
        answer = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error  # a mirror's bare 404
        if isinstance(answer, HfHubHTTPError) and answer.response.status_code == 404:
            return None
        raise


def _from_cache(name: str) -> Path | None:
    """A whole cached copy is used without asking the hub, so a start needs no network."""
    try:
        config = try_to_load_from_cache(name, "config.json")
    except (OSError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) and not _missing_files(Path(config).parent) else None


def _download(name: str) -> Path:
    log.info("Downloading %s from Hugging Face", name)
    try:
        config = download_file(name, "config.json", tqdm_class=_progress_bar(shown=False))
        if config is None:
            raise EngineError(f"Hugging Face has no config.json for {name}. Check the name, or give a folder.")
        folder = config.parent  # named after its commit
        for file_name in SMALL_FILES:
            download_file(name, file_name, revision=folder.name, tqdm_class=_progress_bar(shown=False))
        # Weights come last: whole weights then prove that the optional small files are there too.
        for path in weight_files(folder):
            download_file(name, path.name, revision=folder.name, tqdm_class=_progress_bar(shown=True))
        return folder
    except EngineError:
        raise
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

"""The command, and the reading of another proxy's file."""

from pathlib import Path
from typing import Any

import click
import yaml

from llm_server.cli.importing import litellm, llama_swap
from llm_server.cli.importing.draft import Draft
from llm_server.protocol.jsonio import Json
from llm_server.runtime.logs import printable
from llm_server.settings import syntax
from llm_server.settings.document import text_of
from llm_server.settings.model import MEGABYTE

LARGEST_FILE = 4 * MEGABYTE
MOST_VALUES = 200_000  # anchors can make a small file expand without end


class _Loader(yaml.SafeLoader):
    """Leaves `on`, `off` and dates as text, as llama-swap does: they end up in commands."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_word = node.tag.endswith(":timestamp") or (
            node.tag.endswith(":bool") and node.value.lower() in ("on", "off")
        )
        return node.value if is_word else super().construct_object(node, deep)


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def import_config(file: Path) -> None:
    """Print our config for a LiteLLM or llama-swap file. What could not be carried over goes to stderr."""
    theirs, draft = _read(file), Draft()
    theirs = theirs.get("proxy_config", theirs)  # the values of LiteLLM's Helm chart
    try:
        for name in theirs.pop("include", ()):
            for key, value in _read(file.parent / name).items():
                theirs[key] = theirs.get(key, []) + value if isinstance(value, list) else value
        if theirs.keys() & {"model_list", "litellm_settings", "general_settings", "router_settings"}:
            litellm.translate(theirs, draft)
        elif theirs.keys() & {"models", "peers"}:
            llama_swap.translate(theirs, draft)
        else:
            raise click.ClickException(f"{file} has neither LiteLLM's `model_list` nor llama-swap's `models`.")
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        where = draft.reading or "the top level"
        raise click.ClickException(f"{file}: {where} is not as its program expects ({error!r}). Mend it.") from None
    click.echo(draft.finish(), nl=False)
    for note in draft.notes:
        click.echo(printable(note), err=True)


def _read(path: Path) -> Json:
    try:
        with path.open("rb") as file:
            text = text_of(file.read(LARGEST_FILE + 1))
    except OSError as error:
        raise click.ClickException(f"Cannot read {path}: {error.strerror}.") from None
    if len(text) > LARGEST_FILE:
        raise click.ClickException(f"{path} is over {LARGEST_FILE // MEGABYTE} MB.")
    budget = iter(range(MOST_VALUES))

    def unshared(value: Any) -> Any:
        next(budget)
        if isinstance(value, dict):
            return {str(key): unshared(each) for key, each in value.items() if each is not None}
        return [unshared(each) for each in value] if isinstance(value, list) else value

    try:
        data = unshared(yaml.load(text.replace("\N{NO-BREAK SPACE}", " "), _Loader))
    except yaml.YAMLError as error:
        raise click.ClickException(f"{path}, {syntax.explain(error, text)}") from None
    except (StopIteration, RecursionError):
        raise click.ClickException(f"{path} holds more than {MOST_VALUES} values; remove nested anchors.") from None
    return data if isinstance(data, dict) else {}
